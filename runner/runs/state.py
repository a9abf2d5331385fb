"""What has really become of a run. result.json cannot know that its writer died."""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from runner.runs import lock
from runner.runs.folder import FINAL, Ending, Result, Run, find_runs

SUPERVISOR_GONE = "its launcher ended without a word: it was killed, or the machine went down"
WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "CONFIGURING")
RUNNING = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT")


class Queued(NamedTuple):
    """A row of squeue."""

    id: str
    state: str
    reason: str
    cluster: str
    paths: str  # of its script and its working directory


def ask_slurm(*command: str) -> "subprocess.CompletedProcess[str]":
    """Run one of SLURM's commands without the variables that would filter which jobs it sees."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(command, env=clean, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


@cache
def cluster_name() -> str | None:
    found = re.search(r"^ClusterName\s*=\s*(\S+)", ask_slurm("scontrol", "show", "config").stdout, re.MULTILINE)
    return found and found[1]


def states(runs: Sequence[Run]) -> list[Result]:
    """Each run's result, with the status that is true now and `alive`: whether anyone is still at it."""
    jobs = [run.job() for run in runs]
    users = {str((run.path / "job.json").stat().st_uid) for run, job in zip(runs, jobs, strict=True) if job}
    queues = {asked: _squeue(users, asked) for asked in {job.get("clusters") for job in jobs if job}}
    return [
        _on_slurm(run, job, queues[job.get("clusters")]) if job else _on_a_machine(run)
        for run, job in zip(runs, jobs, strict=True)
    ]


def next_round(root: Path) -> tuple[bool, list[Run]]:
    """Of a sweep with halving on SLURM: whether a job is yet to judge it, and the runs that are to go before that."""
    job = Run(root).job() or {}
    queue = _squeue({str(os.getuid())}, job.get("clusters"))
    rows = [row for row in (queue or {}).get(job["id"], []) if job["script"] in row.paths]
    waits = queue is None or any(row.state in WAITING + RUNNING for row in rows) or job != Run(root).job()
    return waits, [run for run in find_runs(root) if waits and run.job() and run.result()["status"] not in FINAL]


def _squeue(users: set[str], clusters: str | None) -> dict[str, list[Queued]] | None:
    """The users' jobs that SLURM remembers, by id. None if SLURM cannot be asked."""
    columns = "--Format=JobArrayID:|,State:|,Reason:|,Cluster:|,Command:|,WorkDir:|"
    options = [f"--user={','.join(users)}", *([f"--clusters={clusters}"] if clusters else [])]
    answer = ask_slurm("squeue", "--noheader", "--array", "--all", "--states=all", columns, *options)
    queue: dict[str, list[Queued]] = {}
    for row in (Queued(*line.split("|", 4)) for line in answer.stdout.splitlines() if line.count("|") > 4):
        queue.setdefault(row.id, []).append(row)
    return None if answer.returncode else queue


def _on_a_machine(run: Run) -> Result:
    alive = lock.held_by_another(run.path)
    result = run.result()
    if result["status"] == "queued" and not alive and run.exists:  # waiting for its turn in a sweep
        alive = lock.held_by_another(run.code().parent)
    return result | {"alive": True} if alive else _abandoned(run, SUPERVISOR_GONE)


def _on_slurm(run: Run, job: dict[str, Any], queue: dict[str, list[Queued]] | None) -> Result:
    result = run.result() | {"job": job["id"]}
    unknown = result | {"alive": result["status"] not in FINAL, "unknown": True}
    if queue is None:
        return unknown | {"reason": "SLURM does not answer"}
    # Numbers repeat, on other clusters and after a controller's restart. The script's folder does not.
    mark = job.get("script") or f"|{run.about()['cwd']}|"
    row = next((row for row in queue.get(job["id"], []) if mark in row.paths), None)
    if row is None and unknown["alive"] and job.get("cluster") and job["cluster"] != cluster_name():
        return unknown | {"reason": f"it was submitted on the cluster {job['cluster']}; ask there"}
    left_to_others = job.get("shared") and result["status"] in FINAL and not lock.held_by_another(run.path)
    if row and row.state in WAITING + RUNNING and not left_to_others:
        waits = {"status": "queued", "reason": row.reason} if row.state in WAITING else {}
        return result | {"alive": True, "cluster": job.get("clusters") and row.cluster} | waits
    if row and row.state == "CANCELLED" and result["status"] in ("queued", "running", "interrupted"):
        return result | {"status": "cancelled", "alive": False}
    how = f"ended as {row.state}" if row else "left the queue"
    return _abandoned(run, f"SLURM job {job['id']} {how} without a word; see {job['log']}") | {"job": job["id"]}


def _abandoned(run: Run, error: str) -> Result:
    result = run.result()
    if result["status"] not in FINAL:
        ending = run.attempt.ending() or Ending("failed", error)
        result |= {"status": ending.status, "error": ending.error}
    return result | {"alive": False}
