"""Results as words and an exit status."""

import signal
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from runner.launch import signals
from runner.runs.folder import Result, Run, shown
from runner.runs.ranking import Group, ranked, scores, varied_but_seed
from runner.tables import cell, table

NO_GPU = "No GPU found: running on the CPU. device=cpu says that you mean it."
MOSTLY = 0.5
ADVICE = {
    "data": "Loading data took {:.0%} of the time. Try train.workers=4, or keep the data in a TensorDataset.",
    "communication": "Communication took {:.0%} of the time. Try a larger train.batch_size, or fewer ranks.",
}


def exit_status(results: Sequence[Result]) -> int:
    unfinished = [result for result in results if result["status"] not in ("completed", "pruned")]
    if unfinished and signals.received:
        return 128 + signals.received[0]
    unfinished = [result for result in unfinished if result["status"] != "paused"]
    if not unfinished:
        return 0
    if any(result["status"] == "failed" for result in unfinished):
        return 1
    return 128 + int(unfinished[0].get("signal") or signal.SIGTERM)


def in_a_line(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {cell(value)}" for name, value in scores(metrics).items())


def summary(run: Run, result: Result, brief: bool = False) -> str:
    timing = result.get("timing", {})
    took = f" in {_duration(timing['seconds'])}" if timing else ""
    lines = [f"completed {result['step']} steps{took}  {in_a_line(result['metrics'])}"]
    if brief:
        return lines[0]
    if best := result.get("best"):
        window = ", as the mean between two evaluations" if result["objective"].startswith("train/") else ""
        lines.append(f"best {result['objective']}: {cell(best['value'])} at step {best['step']}{window}")
    lines += [text.format(timing[part]) for part, text in ADVICE.items() if timing.get(part, 0) > MOSTLY]
    lines.append(f"weights of step {result['weights_step']}: {shown(run.path / 'model.safetensors')}")
    lines.append(f"curves: tensorboard --logdir {shown(run.path)}")
    return "\n".join(lines)


def done_already(run: Run) -> str:
    return f"{shown(run.path)} is done already  {in_a_line(run.result()['metrics'])}"


def trouble(run: Run, result: Result) -> str:
    unsaved = run.saved_step is None and "command" not in run.about()
    if result["status"] == "failed":
        lost = "\nThere is no checkpoint: a resume would start over." * bool(unsaved and result["step"])
        return f"failed: {result['error']}{lost}\nlogs: {shown(run.path / 'logs')}"
    saved = (
        ", with no checkpoint"
        if unsaved
        else f", saved at step {run.saved_step}" * ((run.saved_step or 0) < result["step"])
    )
    return f"{result['status']} at step {result['step']}{saved}. To go on: python -m runner resume {shown(run.path)}"


def ranking(runs: Sequence[Run], results: Sequence[Result]) -> str:
    """A sweep's varied keys and metrics; and if seeds vary, their means."""
    # Beside a test score stand only the scores of the same weights.
    if not any(
        name.startswith("test/") and result.get("best") and result["best"]["step"] != result.get("weights_step")
        for result in results
        for name in result["metrics"]
    ):
        results = list(map(_with_best, results))
    each = ranked(runs, results, ({"run": run.path.name} | run.about().get("varied", {}) for run in runs))
    groups = ranked(runs, results, map(varied_but_seed, runs))
    tables = [[_row(group, {}) for group in each]]
    tables += [[_row(group, {"seeds": len(group.counted)}) for group in groups]] * (len(groups) < len(each))
    return "\n\n".join(map(table, tables))


def _with_best(result: Result) -> Result:
    """A score at a rung is no checkpoint's, and may be better than the best."""
    if not result.get("best") or (result.get("rungs") and result["status"] != "completed"):
        return result
    return result | {"metrics": {f"best {result['objective']}": result["best"]["value"]} | result["metrics"]}


def _row(group: Group, count: dict[str, int]) -> dict[str, Any]:
    cells = {name: " ± ".join(cell(each) for each in pair if each is not None) for name, pair in group.spreads.items()}
    return group.settings | count | {"status": group.status, "step": group.step} | cells


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))
