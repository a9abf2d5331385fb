"""Where a run stands. It is the same on all ranks. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Progress:
    step: int = 0  # finished steps
    epoch: int = 0  # that the next batch is in
    ends_epoch: bool = False  # whether the last step did
    total_steps: int | None = None  # None while a stream decides
    first_total_steps: int | None = None  # the run's length when it began, which schedules keep to

    metrics: dict[str, Any] = field(default_factory=dict)  # the latest of each
    evaluated: int = 0  # the step of the last evaluation
    best_step: int | None = None
    best_value: float | None = None
    stale: int = 0  # evaluations since the best

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "total_steps"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Position(NamedTuple):
    step: int
    epoch: int
    total_steps: int | None


current = Progress()  # only for the function below, which users' code calls without an argument


def progress() -> Position:
    """The finished steps, the epoch and the run's length in steps. Outside a run: 0, 0 and None."""
    return Position(current.step, current.epoch, current.total_steps)
