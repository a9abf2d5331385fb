"""Results as words and an exit status."""

import signal
import statistics
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from runner.launch import signals
from runner.runs.folder import Result, Run, shown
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


def scores(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.endswith("/samples")}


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
    """A sweep's varied keys and metrics, best first; and if seeds vary, their means."""
    # Beside a test score stand only the scores of the same weights.
    with_best = not any(
        name.startswith("test/") and result.get("best") and result["best"]["step"] != result.get("weights_step")
        for result in results
        for name in result["metrics"]
    )
    rows, groups = [], dict[str, list[tuple[dict[str, Any], Result]]]()
    for run, result in sorted(zip(runs, results, strict=True), key=lambda pair: _rank(pair[1], with_best)):
        best = {f"best {result['objective']}": result["best"]["value"]} if with_best and result.get("best") else {}
        varied = run.about().get("varied", {})
        rows.append({"run": run.path.name, **varied, "status": result["status"]} | best | scores(result["metrics"]))
        settings = {key: value for key, value in varied.items() if key != "seed"}
        groups.setdefault(repr(settings), []).append((settings, result | {"metrics": best | result["metrics"]}))
    if len(groups) == len(rows):
        return table(rows)
    means = []
    for group in groups.values():
        counted, spreads = over_runs([result for _, result in group])
        cells = {name: f"{cell(mean)} ± {cell(std or 0.0)}" for name, (mean, std) in spreads.items()}
        means.append(
            (
                _rank(counted[0], False)[:2],
                _signed(counted[0], spreads, with_best),
                group[0][0] | {"seeds": len(counted)} | cells,
            )
        )
    return f"{table(rows)}\n\n{table([row for *_, row in sorted(means, key=lambda each: each[:2])])}"


def over_runs(results: Sequence[Result]) -> tuple[list[Result], dict[str, tuple[float, float | None]]]:
    """The runs that count, which are the completed ones if there are any; and each metric's mean and deviation."""
    counted = [each for each in results if each["status"] == "completed"] or list(results)
    values: dict[str, list[float]] = {}
    for name, value in (pair for result in counted for pair in scores(result["metrics"]).items()):
        values.setdefault(name, []).extend([] if value is None else [value])
    return counted, {
        name: (statistics.fmean(each), statistics.stdev(each) if len(each) > 1 else None)
        for name, each in values.items()
        if each
    }


def _rank(result: Result, with_best: bool) -> tuple[bool, int, float]:
    """Of pruned runs, those that got further come first."""
    value = (result.get("best") or {}).get("value") if with_best else result["metrics"].get(result.get("objective"))
    if result["status"] == "pruned" and result.get("rungs"):
        value = result["rungs"][min(result["rungs"], key=int)]
    sign = -1 if result.get("objective_mode") == "max" else 1
    further = -len(result.get("rungs", ())) if result["status"] == "pruned" else 0
    return result["status"] != "completed", further, float("inf") if value is None else sign * value


def _signed(result: Result, spreads: dict[str, tuple[float, Any]], with_best: bool) -> float:
    mean = spreads.get("best " * with_best + result.get("objective", ""), (None,))[0]
    return float("inf") if mean is None else -mean if result.get("objective_mode") == "max" else mean


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))
