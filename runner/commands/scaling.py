"""The report of a speed test: its figures, what they mean, and a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner import tables
from runner.launch import summary
from runner.runs.folder import Result, Run, write_json, write_text

Row = dict[str, Any]
POOR = 0.7  # of the ideal speed-up
NOTICEABLE = 0.2  # of the time


def summarise(runs: Sequence[Run], results: Sequence[Result], cores: int | None) -> list[Row]:
    """One row for each strategy, backend and number of ranks. `cores` are those that all ranks shared, if known."""
    trials: dict[tuple[str, str, int], list[Result]] = {}
    for run, result in zip(runs, results, strict=True):
        if result["status"] == "completed":
            key = run.about()["choices"]["strategy"], result["hardware"]["backend"], result["hardware"]["size"]
            trials.setdefault(key, []).append(result)
    speeds = {key: [result["timing"]["samples_per_s"] for result in same] for key, same in trials.items()}
    # Against the fastest way to use the fewest ranks: that is what the user would otherwise run.
    fewest = min((ranks for _, _, ranks in trials), default=1)
    base = max((statistics.mean(speed) for (_, _, ranks), speed in speeds.items() if ranks == fewest), default=1)
    rows = []
    for key, same in sorted(trials.items()):
        shares = {
            part: statistics.mean(result["timing"][part] for result in same) for part in ("communication", "data")
        }
        row: Row = dict(zip(("strategy", "backend", "ranks"), key, strict=True)) | {
            "trials": len(same),
            "samples_per_s": _spread(speeds[key]),
            "speedup": _spread([speed / base for speed in speeds[key]]),
            "final_loss": _spread([result["metrics"]["train/loss"] for result in same]),
            "peak_memory_mb": max(result["timing"]["peak_memory_mb"] for result in same),
            "shares": {"compute": max(0.0, 1 - sum(shares.values())), **shares},
        }
        rows.append(row | {"advice": _advice(row, fewest, same[0]["hardware"]["device"], cores)})
    return rows


def write(rows: list[Row], folder: Path) -> str:
    """Write speedtest.txt, .json and .png. Returns the text."""
    table = []
    for row in rows:
        cells = {name: row[name] for name in ("strategy", "backend", "ranks")}
        cells["samples/s"] = "{mean:.0f} ± {deviation:.0f}".format(**row["samples_per_s"])
        cells["speed-up"] = "{mean:.2f} ± {deviation:.2f}".format(**row["speedup"])
        cells["final loss"] = "{mean:.4g} ± {deviation:.2g}".format(**row["final_loss"])
        cells["peak MB"] = f"{row['peak_memory_mb']:.0f}"
        table.append(cells | {part: f"{share:.0%}" for part, share in row["shares"].items()})
    notes = [
        f"{row['strategy']} on {row['backend']}, {row['ranks']} ranks: {row['advice']}" for row in rows if row["advice"]
    ]
    text = "\n".join([tables.table(table), *[""] * bool(notes), *notes])
    write_text(folder / "speedtest.txt", text + "\n")
    write_json(folder / "speedtest.json", rows)
    _plot(rows, folder / "speedtest.png")
    return text


def _spread(values: list[float]) -> dict[str, float]:
    return {"mean": statistics.mean(values), "deviation": statistics.stdev(values) if len(values) > 1 else 0.0}


def _advice(row: Row, fewest: int, device: str, cores: int | None) -> str | None:
    shares = row["shares"]
    if device == "cpu" and cores and row["ranks"] > cores:
        return f"the CPU ranks outnumber the {cores} cores, so this says nothing about as many GPUs."
    if row["ranks"] == fewest or row["speedup"]["mean"] >= POOR * row["ranks"] / fewest:
        return None
    if shares["data"] >= max(NOTICEABLE, shares["communication"]):
        return summary.ADVICE["data"].format(shares["data"])
    if shares["communication"] >= NOTICEABLE:
        other = " On CPUs, also try backend=mpi." if (device, row["backend"]) == ("cpu", "gloo") else ""
        return summary.ADVICE["communication"].format(shares["communication"]) + other
    if device == "cpu" and cores:
        return "one CPU rank uses all the cores already. To compare one core for each rank, add threads=1."
    return "each rank's share of the batch is too small to keep it busy. Try a larger train.batch_size."


def _plot(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    counts = sorted({row["ranks"] for row in rows})
    panels = dict(zip(("speedup", "final_loss"), figure.subplots(1, 2), strict=True))
    panels["speedup"].plot(counts, [count / counts[0] for count in counts], ":", color="grey", label="ideal")
    for (name, panel), title in zip(panels.items(), ("speed-up", "final loss"), strict=True):
        for line in dict.fromkeys((row["strategy"], row["backend"]) for row in rows):
            points = [(row["ranks"], *row[name].values()) for row in rows if (row["strategy"], row["backend"]) == line]
            panel.errorbar(*zip(*points, strict=True), marker="o", capsize=3, label=", ".join(line))
        panel.set(xlabel="ranks", ylabel=title, xticks=counts)
    panels["speedup"].legend()
    figure.savefig(file, dpi=120)
