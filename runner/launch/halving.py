"""Successive halving: which of a sweep's runs go on, and how far.

That is worked out anew each time from the scores in the runs' folders, so it needs no process that stays alive, and
depends neither on the hardware nor on who finished first.
"""

import math
import statistics
from collections.abc import Sequence

from runner.config.schema import Sweep
from runner.runs.folder import Result, Run
from runner.runs.ranking import varied_but_seed

OVER = ("completed", "failed")


def advance(runs: Sequence[Run], settings: Sweep) -> list[Run]:
    """While no run is going: mark each as pruned, paused or queued, and return the queued ones."""
    assert settings.halving
    results = {run: run.result() for run in runs}
    if any(result["status"] in ("interrupted", "cancelled") for result in results.values()):
        return []
    by_settings: dict[str, list[Run]] = {}
    for run in runs:
        by_settings.setdefault(repr(varied_but_seed(run)), []).append(run)
    groups, rungs = list(by_settings.values()), 0
    while settings.halving**rungs < len(groups):
        rungs += 1
    ladder = [settings.halving**power for power in range(rungs, 0, -1)]  # a run's length over each is a rung
    for divisor in (*ladder, 1):
        left = [run for group in groups for run in group if results[run]["status"] not in OVER]
        if due := [run for run in left if str(divisor) not in results[run].get("rungs", {})]:
            break
        if divisor > 1:
            ranked = sorted(groups, key=lambda group: statistics.fmean(_loss(results[run], divisor) for run in group))
            kept = ranked[: math.ceil(len(groups) / settings.halving)]
            groups = [group for group in groups if group in kept]
    pause = {"divisor": divisor} if divisor > 1 else None
    for run, result in results.items():
        status = "queued" if run in due else "paused" if run in left else "pruned"
        if result["status"] not in (*OVER, status) or run in due:
            (run.path / "job.json").unlink(missing_ok=True)
            run.update(status=status, pause=pause if run in due else None, ladder=ladder)
    return due


def _loss(result: Result, divisor: int) -> float:
    """Lower is better. A run that failed before the rung is worst; one that ended before it counts with its best."""
    ended = (result.get("best") or {}).get("value") if result["status"] == "completed" else None
    value = result.get("rungs", {}).get(str(divisor), ended)
    return math.inf if value is None else value if result["objective_mode"] == "min" else -value
