"""Submit runs to SLURM and follow them from the login node."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.plan import Plan
from runner.config.schema import Config
from runner.errors import Refused
from runner.launch import sbatch, signals
from runner.launch.follow import Follower
from runner.runs import lock, state
from runner.runs.folder import FINAL, Run, shown, write_json
from runner.runs.topology import Topology, topology_for

LARGEST_ARRAY = 1000  # SLURM's default MaxArraySize


def check(root: Path) -> None:
    if not shutil.which("sbatch") or not shutil.which("srun"):
        raise Refused("cluster=slurm needs sbatch, which is not on PATH. Submit from a login node.")
    if "\\" in str(root):
        raise Refused(f"out={root}: SLURM cannot write logs under a name with a backslash.")


def slurm_topology(config: Config) -> Topology:
    device = "cpu" if config.device == "cpu" else "cuda"
    return topology_for(config, config.nodes, config.nodes * (config.gpu_count or 1), device)


def print_scripts(plans: Sequence[Plan], root: Path) -> None:
    for jobs in _arrays(plans):
        first = jobs[0][0]
        script, _ = sbatch.submit(
            sbatch.options(first.config), [[plan.folder for plan in job] for job in jobs], root, dry=True
        )
        line = shlex.join(sbatch.srun(first.config, first.folder, sbatch.cpus_per_task(first.config)))
        print(f"{script}# which starts the ranks with:\n# {line}\n")


def submit(plans: Sequence[Plan], root: Path, follower: Follower, then_judge: bool = False) -> None:
    """`then_judge` adds a job that decides, once these have ended, which runs of the sweep go on."""
    ids = []
    with signals.deferred():  # a job must not be left without its id in the folder
        for jobs in _arrays(plans):
            (root / "slurm").mkdir(exist_ok=True)
            settings = sbatch.options(jobs[0][0].config)
            try:
                array, script = sbatch.submit(settings, [[plan.folder for plan in job] for job in jobs], root)
            except Refused as refusal:
                raise _given_up(plans, root, str(refusal)) from None
            ids.append(array)
            for number, job in enumerate(jobs):
                own = f"{array}_{number}" if len(jobs) > 1 else array
                for plan in job:
                    _note(plan.folder, own, script, root, settings, shared=len(job) > 1)
                    follower.start(
                        Run(plan.folder), f"{slurm_topology(plan.config).describe(plan.config)} as SLURM job {own}"
                    )
        if then_judge and plans:
            settings = sbatch.options_of_a_short_job(plans[0].config, ids)
            try:
                _note(root, *sbatch.submit(settings, [["--judge", root]], root), root, settings, shared=False)
            except Refused as refusal:
                advice = f"After each round, go on with: python -m runner resume {shown(root)}"
                print(f"sbatch refused the job that would start the next round: {refusal}\n{advice}", file=sys.stderr)
    if plans and (then_judge or plans[0].folder == root):
        lock.release(root)  # to the job
    if any(not plan.config.cluster.wait for plan in plans):
        follower.say(_how_to_come_back(root))


def follow(runs: list[Run], root: Path, follower: Follower) -> None:
    """Until they have ended, and so have those that a judge submits after them."""
    reasons, running, began = set[str](), list[Run](), time.monotonic()
    asked, judged = began, bool(runs) and Run(root) not in runs and bool(Run(root).job())
    try:
        while runs or judged:
            if signals.received:
                raise signals.Interrupted(signals.received[0])
            time.sleep(0.2)
            follower.refresh(running)
            # The controller is shared, and sites forbid asking it often.
            age = asked - began
            with suppress(OSError):
                soon = age < 50 and any(run.result()["status"] in FINAL for run in running)
                if time.monotonic() - asked < (0.5 if soon else 0.5 + age / 20 if age < 50 else min(30, 10 + age / 60)):
                    continue
                asked, running = time.monotonic(), []
                if not runs:
                    judged, runs = state.next_round(root)
                    for run in runs:
                        follower.start(run, f"goes on as SLURM job {(run.job() or {}).get('id')}")
                    continue
                for run, result in zip(list(runs), state.states(runs), strict=True):
                    if not result["alive"]:
                        follower.finish(run, result)
                        runs.remove(run)
                    elif result["status"] != "queued":
                        running.append(run)
                    elif result.get("reason", "None") not in {"None", *reasons}:
                        reasons.add(result["reason"])
                        follower.say(f"job {result['job']} is waiting: {result['reason']}")
    except signals.Interrupted:
        follower.close()
        print(f"\nThe jobs go on. {_how_to_come_back(root)}", file=sys.stderr)
        raise


def _arrays(plans: Sequence[Plan]) -> Iterator[list[list[Plan]]]:
    """The plans grouped into jobs, and those by the resources that they need."""
    shapes: dict[str, list[Plan]] = {}
    for plan in plans:
        shapes.setdefault(repr((sbatch.options(plan.config), plan.config.sweep.runs_per_gpu)), []).append(plan)
    for shape in shapes.values():
        sharing = shape[0].config.sweep.runs_per_gpu
        jobs = [shape[start : start + sharing] for start in range(0, len(shape), sharing)]
        yield from (jobs[start : start + LARGEST_ARRAY] for start in range(0, len(jobs), LARGEST_ARRAY))


def _note(folder: Path, job: str, script: str, root: Path, settings: dict[str, Any], shared: bool) -> None:
    others = (
        settings["additional_parameters"].get("clusters")
        or os.environ.get("SBATCH_CLUSTERS")
        or os.environ.get("SLURM_CLUSTERS")
    )
    where = {"clusters": others} if others else {"cluster": state.cluster_name()}
    about = {
        "id": job,
        "folder": str(folder),
        "log": str(root / "slurm" / f"{job}.log"),
        "script": script,
        "shared": shared,
    }
    write_json(folder / "job.json", about | where)


def _given_up(plans: Sequence[Plan], root: Path, refusal: str) -> Refused:
    unsubmitted = [run for run in (Run(plan.folder) for plan in plans) if not run.job()]
    for run in unsubmitted:
        run.update(status="failed", error=refusal)
    others = f"\nThe jobs above go on. {_how_to_come_back(root)}" if len(unsubmitted) < len(plans) else ""
    return Refused(f"sbatch refused the job:\n{refusal}{others}")


def _how_to_come_back(root: Path) -> str:
    return f"To look: python -m runner status {shown(root)}\nTo stop: python -m runner cancel {shown(root)}"
