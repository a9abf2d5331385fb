"""The means of many passes, kept on their device until they are wanted; and where the time goes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure

Means = dict[str, tuple[Any, Any]]  # by name: a mean, and the number of items that it is over
Entry = tuple[int, str, Means, bool]  # a step, a prefix such as train/critic, and whether the task gave the count
Sums = dict[str, list[float]]  # by name: the sum over items, and their number


class Metrics:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.since_log: Sums = {}
        self.since_evaluation: Sums = {}

    def add(self, step: int, prefix: str, means: Means, counted: bool = False) -> None:
        self.entries.append((step, prefix, means, counted))

    def take(self) -> list[Entry]:
        """This rank's entries as plain numbers, with one wait for the device."""
        entries, self.entries = self.entries, []
        held = [each for entry in entries for pair in entry[2].values() for each in pair if isinstance(each, Tensor)]
        if not held:
            return entries
        numbers = iter(torch.stack([tensor.reshape(()).double() for tensor in held]).tolist())

        def plain(pair: tuple[Any, Any]) -> Any:
            return [next(numbers) if isinstance(each, Tensor) else each for each in pair]

        return [(step, prefix, {k: plain(v) for k, v in each.items()}, c) for step, prefix, each, c in entries]

    def merge(self, of_ranks: Iterable[list[Entry]], skips_overflows: bool) -> float:
        """Returns the items that tasks have counted; where several phases count, the most of any."""
        items: Counter[str] = Counter()
        steps: dict[tuple[int, str], Sums] = {}
        for step, prefix, each, counted in (entry for entries in of_ranks for entry in entries):
            add(steps.setdefault((step, prefix), {}), prefix, each)
            items[prefix] += each["loss"][1] * counted
        for (step, prefix), sums in sorted(steps.items(), key=lambda item: item[0][0]):
            loss = sums.get(f"{prefix}/loss", [0.0])[0]
            if math.isfinite(loss):
                for total in (self.since_log, self.since_evaluation):
                    for name, (value, count) in sums.items():
                        own = total.setdefault(name, [0.0, 0.0])
                        own[0], own[1] = own[0] + value, own[1] + count
            elif not skips_overflows:
                whose = "the loss" if prefix == "train" else f"the loss of phases.{prefix.partition('/')[2]}"
                raise Failure(
                    f"{whose} is {loss} at step {step}; no checkpoint holds that step. "
                    "Try a lower optimizer.lr or train.clip_norm=1, and look for NaN in the data."
                )
        return max(items.values(), default=0)

    def state_dict(self) -> dict[str, Any]:
        return {"since_log": self.since_log, "since_evaluation": self.since_evaluation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def add(sums: Sums, prefix: str, more: Means) -> None:
    for name, (value, count) in more.items():
        if count:
            own = sums.setdefault(f"{prefix}/{name}", [0.0, 0.0])
            own[0], own[1] = own[0] + value * count, own[1] + count


def means(sums: Sums) -> dict[str, Any]:
    return {name: total / count for name, (total, count) in sums.items()}


def for_json(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}


class Meter:
    """Speed and memory."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.samples, self.data, self.seconds = 0, 0.0, 0.0  # this rank's, since its last reading
        self.window: Counter[str] = Counter()  # over the ranks, since the last log
        self.steady: Counter[str] = Counter()  # over the ranks, without the first window and its warm-up
        self.first: Counter[str] | None = None
        self.peak_mb = 0.0

    def add(self, samples: int, data: float, seconds: float) -> None:
        self.samples, self.data, self.seconds = self.samples + samples, self.data + data, self.seconds + seconds

    def read(self) -> dict[str, float]:
        reading = {"samples": self.samples, "data": self.data, "seconds": self.seconds}
        self.samples, self.data, self.seconds = 0, 0.0, 0.0
        return reading | {
            "communication": self.context.stopwatch.take(),
            "peak_mb": devices.peak_memory_mb(self.context.device),
        }

    def merge(self, readings: Sequence[dict[str, float]], items: float) -> None:
        self.peak_mb = max(reading["peak_mb"] for reading in readings)
        self.window.update(
            {name: sum(each[name] for each in readings) / len(readings) for name in readings[0]} | {"items": items}
        )

    def close_window(self) -> dict[str, float]:
        window, self.window = self.window, Counter()
        if self.first is None:
            self.first = window
        else:
            self.steady.update(window)
        return self._rates(window)

    def summary(self) -> dict[str, float]:
        totals = self.steady or self.first
        if not totals:
            return {}
        return {name: min(1.0, totals[name] / totals["seconds"]) for name in ("data", "communication")} | self._rates(
            totals
        )

    def _rates(self, totals: Counter[str]) -> dict[str, float]:
        rates = {f"{name}_per_s": totals[name] / totals["seconds"] for name in ("samples", "items") if totals[name]}
        return rates | {"peak_memory_mb": self.peak_mb}
