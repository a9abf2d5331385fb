"""All that passes between a rank's work and its watchdog. Imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runner.runs.folder import Ending


@dataclass
class Heartbeat:
    step: int = 0
    ticks: int = 0  # grows whenever the work gets anywhere
    syncs: int = 0  # grows whenever all ranks have met, so that none of them can be stuck
    activity: str = "starting"
    patient: bool = True  # whether this activity may take any time, as long as it does not wait for other ranks
    unsaved: bool = False  # while there is nothing to lose, a stop request ends the run at once
    stop: Ending | None = None  # set by the watchdog

    def tick(self) -> None:
        self.ticks += 1

    @contextmanager
    def doing(self, activity: str, patient: bool = True) -> Iterator[None]:
        before = self.activity, self.patient
        self.activity, self.patient = activity, patient
        self.tick()
        try:
            yield
        finally:
            self.tick()
            self.activity, self.patient = before
