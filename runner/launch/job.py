"""The batch step of a SLURM job: supervise each of its runs' `srun`, and requeue at the time limit."""

import dataclasses
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from runner.config import frozen
from runner.config.plan import Plan
from runner.config.schema import Config
from runner.errors import Refused
from runner.launch import console, halving, programs, sbatch, signals, slurm, summary
from runner.launch.follow import Follower
from runner.launch.supervisor import Processes, Supervisor, saving_first
from runner.runs import importer, lock, state
from runner.runs.folder import FINAL, Run, find_runs, shown

FRUITLESS_ALLOCATIONS = 2
CONTROLLER_PATIENCE_S = 600.0  # in effect, until the time limit ends the job


def supervise(runs: Sequence[Run]) -> int:
    active: dict[Supervisor, tuple[Config, int]] = {}  # with the step at which each began
    to_requeue: list[Supervisor] = []
    with saving_first(active):
        for run in runs:
            if config := _take(run):
                cpus = sbatch.cpus_per_task(config) or _cpus_given(config)
                topology = slurm.slurm_topology(config)
                topology = dataclasses.replace(
                    topology, threads=topology.threads or max(1, cpus - config.train.workers)
                )
                active[Supervisor(run, config, topology, partial(_start, run, config, cpus))] = (
                    config,
                    run.result()["step"],
                )
        while active:
            time.sleep(0.1)
            for supervisor in [each for each in active if each.poll()]:
                config, step_before = active.pop(supervisor)
                if supervisor.ending.status != "interrupted":
                    supervisor.settle()
                    lock.release(supervisor.run.path)
                elif supervisor.ending.signal != signal.SIGUSR2 or _may_go_on(supervisor, config, step_before):
                    to_requeue.append(supervisor)
    if to_requeue:
        _requeue(to_requeue)
    results = [run.result() for run in runs]
    for result in results:
        print(result["error"] or f"{result['status']} at step {result['step']}", flush=True)
    programs.wait_for_trackers()
    return summary.exit_status(results)


def judge(root: Path) -> int:
    """Between two rounds of a sweep with halving."""
    lock.acquire(root, patience_s=120)
    runs = find_runs(root)
    results = state.states(runs)
    if _is_ours(Run(root)) and not any(result["alive"] for result in results):
        for run, result in zip(runs, results, strict=True):
            run.update(status=result["status"], error=result["error"])
        importer.enter(runs[0])
        plans = {run: Plan(run.path, values := run.config(), frozen.load(values), []) for run in runs}
        due = halving.advance(runs, plans[runs[0]].config.sweep)
        slurm.submit([plans[run] for run in due], root, Follower(root, verbose=True), then_judge=True)
    return 0


def _take(run: Run) -> Config | None:
    """None for a run that has ended, or has gone to another job, before this one was requeued."""
    try:
        lock.acquire(run.path, patience_s=120)  # the submitter still holds it while it notes the job's id
    except Refused:
        if _is_ours(run):
            raise
        return None
    before = run.result()["status"]
    if not _is_ours(run) or (
        before in FINAL and before != "interrupted" and (before != "failed" or (run.job() or {}).get("shared"))
    ):
        lock.release(run.path)
        return None
    importer.enter(run)
    return frozen.load(run.config())


def _is_ours(run: Run) -> bool:
    return (run.job() or {"id": _job_id()})["id"] == _job_id()


def _start(run: Run, config: Config, cpus: int) -> Processes:
    return {"srun": programs.start_program(sbatch.srun(config, run.path, cpus), {}, run.log("srun"))}


def _cpus_given(config: Config) -> int:
    of_nodes = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))  # such as 16(x2),8
    return max(1, min(map(int, of_nodes)) // ((config.gpu_count or 1) * config.sweep.runs_per_gpu))


def _may_go_on(supervisor: Supervisor, config: Config, step_before: int) -> bool:
    """At the time limit."""
    run, result = supervisor.run, supervisor.run.result()
    fruitless = result.get("fruitless", 0) + 1 if result["step"] <= step_before else 0
    requeues, most = result.get("requeues", 0) + 1, config.cluster.max_num_timeout
    if fruitless >= FRUITLESS_ALLOCATIONS:
        problem = f"{fruitless} allocations in a row ran out at step {result['step']} with no progress"
    elif most is not None and requeues > most:
        problem = f"out of time after cluster.max_num_timeout={most} requeues"
    else:
        run.update(fruitless=fruitless, requeues=requeues)
        return True
    run.update(fruitless=0, requeues=0)
    advice = f"Give it longer: python -m runner resume {shown(run.path)} cluster.timeout_min=MINUTES"
    supervisor.settle(status="failed", error=f"{problem}. {advice}")
    return False


def _requeue(saved: list[Supervisor]) -> None:
    """Preemption, scancel and the hard time limit all send SIGTERM. Only SLURM knows which it was."""

    def settle(status: str, problem: str = "") -> None:
        for each in saved:
            again = f"saved, but not requeued: {problem}. To go on: python -m runner resume {shown(each.run.path)}"
            each.settle(status=status, error=again if problem else None)
            if status == "queued":  # the job may next run on a node that cannot see this process end
                lock.release(each.run.path)

    warned = any(each.ending.signal == signal.SIGUSR2 for each in saved)
    deadline = time.monotonic() + (CONTROLLER_PATIENCE_S if warned else 0)
    while True:
        job = _about_job()
        if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return settle("queued")
        if job.get("JobState") in ("COMPLETING", "CANCELLED"):  # even if it was cancelled while it saved
            return settle("interrupted" if job.get("Reason") == "TimeLimit" else "cancelled")
        # A preempted job that leaves within its GraceTime would count as having ended by itself.
        if not warned and job.get("PreemptTime", "None") == "None":
            return settle("interrupted")
        settle("queued")
        answer = state.ask_slurm("scontrol", "requeue", _job_id())
        if answer.returncode <= 0:  # below 0, the requeue's own signal has reached scontrol
            return
        settle("failed", answer.stderr.strip())
        if time.monotonic() > deadline or signal.SIGTERM in signals.received or "disabled" in answer.stderr:
            return
        time.sleep(5)


def _about_job() -> dict[str, str]:
    answer = state.ask_slurm("scontrol", "show", "job", "--oneliner", _job_id())
    return dict(field.partition("=")[::2] for field in reversed(answer.stdout.split()))  # free text comes last


def _job_id() -> str:
    # The plain id of an array's last task would name the whole array.
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


if __name__ == "__main__":
    signals.install()
    console.forgive()
    with signals.deferred():
        is_judge = sys.argv[1] == "--judge"
        signals.exit(judge(Path(sys.argv[2])) if is_judge else supervise([Run(Path(each)) for each in sys.argv[1:]]))
