"""Runs as groups that differ only in their seeds or folds: each group's means, and which group leads."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from runner.runs.folder import Result, Run


@dataclass
class Group:
    settings: dict[str, Any]
    members: list[tuple[Run, Result]]

    def __post_init__(self) -> None:
        """Scores from different stages do not mix, so only the runs that got furthest count."""
        results = [result for _, result in self.members]
        self.stage = min(map(_stage, results))
        self.counted = [each for each in results if _stage(each) == self.stage]
        self.status = ", ".join(sorted({each["status"] for each in results}))
        self.step = min(each["step"] for each in self.counted)
        values: dict[str, list[float]] = {}
        for name, value in (pair for each in self.counted for pair in scores(each["metrics"]).items()):
            values.setdefault(name, []).extend([] if value is None else [value])
        self.spreads = {  # the mean and the sample deviation
            name: (statistics.fmean(each), statistics.stdev(each) if len(each) > 1 else None)
            for name, each in values.items()
            if each
        }

    def place(self) -> tuple[tuple[int, int], float]:
        objective, mode = self.counted[0].get("objective", ""), self.counted[0].get("objective_mode")
        spread = self.spreads.get(f"best {objective}") or self.spreads.get(objective)
        return self.stage, math.inf if spread is None else -spread[0] if mode == "max" else spread[0]


def ranked(runs: Iterable[Run], results: Iterable[Result], settings: Iterable[dict[str, Any]]) -> list[Group]:
    """One group for each of the distinct `settings`. Those that got furthest come first, and among them the best."""
    members: dict[str, tuple[dict[str, Any], list[tuple[Run, Result]]]] = {}
    for run, result, own in zip(runs, results, settings, strict=True):
        members.setdefault(repr(own), (own, []))[1].append((run, result))
    return sorted((Group(*each) for each in members.values()), key=Group.place)


def varied_but_seed(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.about().get("varied", {}).items() if key != "seed"}


def scores(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.endswith("/samples")}


def _stage(result: Result) -> tuple[int, int]:
    """Lower is further."""
    if result["status"] == "completed":
        return 0, 0
    if result["status"] == "pruned":
        return 2, -len(result.get("rungs", ()))
    return 3 if result["status"] == "failed" else 1, -result["step"]
