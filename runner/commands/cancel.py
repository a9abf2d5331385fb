"""`cancel DIR`: stop a run or a sweep, on a machine or in SLURM's queue. Running ones save first."""

import signal
import time

from runner.commands.arguments import folder_and_rest
from runner.errors import Failure, Refused
from runner.runs import lock, state
from runner.runs.folder import FINAL, shown

PATIENCE_S = 60


def main(arguments: list[str]) -> int:
    root, runs, rest = folder_and_rest("cancel", arguments)
    if rest:
        raise Refused(f"cancel takes one folder, but also got {rest[0]}.")
    results = dict(zip(runs, state.states(runs), strict=True))
    live = [run for run, result in results.items() if result["alive"] or result["status"] == "paused"]
    if not live:
        print(f"nothing in {shown(root)} is queued or running")
        return 0
    if unsure := [run for run in live if results[run].get("unknown")]:
        raise Failure(f"the job of {shown(unsure[0].path)} cannot be told from others: {results[unsure[0]]['reason']}.")
    # The waiting ones first, so that none of them takes the place of a running one.
    for run in sorted(live, key=lambda run: run.result()["status"] == "running"):
        if run.result()["status"] in ("queued", "paused"):
            run.update(status="cancelled")
        run.attempt.ask_to_stop(signal.SIGTERM, "cancelled")
    # A job that has other runs too ends by itself with the last of them.
    jobs = [
        run
        for run in live
        if results[run]["alive"] and (job := run.job()) and (not job.get("shared") or run.path != root)
    ]
    for cluster in {results[run].get("cluster") for run in jobs}:
        ids = {results[run]["job"] for run in jobs if results[run].get("cluster") == cluster}
        if (
            answer := state.ask_slurm("scancel", "--quiet", *[f"--clusters={cluster}"] * bool(cluster), *ids)
        ).returncode:
            raise Failure(f"scancel: {answer.stderr.strip()}")
    deadline = time.monotonic() + PATIENCE_S
    while busy := [run for run in live if run.result()["status"] not in FINAL and lock.held_by_another(run.path)]:
        if time.monotonic() > deadline:
            raise Failure(f"{shown(busy[0].path)} was asked to stop, and has not yet finished its step and saved.")
        for run in busy:  # again, for one that was just starting
            run.attempt.ask_to_stop(signal.SIGTERM, "cancelled")
        time.sleep(0.1)
    for run in live:
        if run.result()["status"] not in ("completed", "failed"):
            run.update(status="cancelled")
        print(f"{shown(run.path)}: {run.result()['status']} at step {run.result()['step']}")
    return 0
