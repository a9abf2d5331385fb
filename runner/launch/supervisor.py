"""See one run's ranks to their end, and write down how they ended. Every launcher does this the same way."""

import dataclasses
import signal
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from runner.config.schema import Config
from runner.errors import KILLED_ADVICE, as_overrides, retrying, with_advice
from runner.launch import programs, signals
from runner.runs.folder import Ending, Run
from runner.runs.topology import Topology

# Ranks by their number, or a program that starts them by its name.
Processes = dict[int | str, BaseProcess]

TERMINATE_AFTER_S, KILL_AFTER_S = 1.0, 3.0  # ranks leave by themselves once an ending is written
ORDERLY_EXIT_S = 30.0
PATIENCE_S = 60.0  # with the file system


class Supervisor:
    def __init__(self, run: Run, config: Config, topology: Topology, start: Callable[[], Processes]) -> None:
        self.run, self.topology, self.start = run, topology, start
        self.ending = Ending("failed", "the run's folder cannot be written")
        self.all_ended_at: float | None = None
        self._begin()
        self.release_tracker: Callable[[], object] = list
        if config.tracker and "command" not in run.about():
            with suppress(OSError):
                self.release_tracker = programs.start_tracker(
                    run, config.cluster.python * (config.cluster.kind == "slurm")
                )

    def poll(self) -> bool:
        """Whether all processes are gone. Then `ending` says how, and `settle` is due."""
        try:
            return self._poll()
        except OSError:  # of the folder, not of the ranks: look again
            if all(process.exitcode is not None for process in self.processes.values()):
                self.all_ended_at = self.all_ended_at or time.monotonic()
            time.sleep(0.1)
            return time.monotonic() - (self.all_ended_at or time.monotonic()) > PATIENCE_S

    def settle(self, **changes: Any) -> None:
        ending = dataclasses.replace(self.ending, **changes)
        step = max(ending.step, retrying(self.run.result, PATIENCE_S)["step"])
        retrying(
            partial(self.run.update, status=ending.status, step=step, error=ending.error, signal=ending.signal),
            PATIENCE_S,
        )
        if self.topology.restartable:  # otherwise ranks on other nodes may have yet to read the ending
            self.run.attempt.clear()
        self.release_tracker()

    def _poll(self) -> bool:
        attempt = self.run.attempt
        if signals.received:
            attempt.ask_to_stop(signals.received[0])
        if signals.insisted():
            attempt.end(Ending("interrupted", signal=signals.received[0]))
        ended = {name: process.exitcode for name, process in self.processes.items() if process.exitcode is not None}
        ending = attempt.ending()
        if ended and not ending:
            name = min(ended, key=ended.__getitem__)  # a signal before an exit status
            if (stop := attempt.ending("stop")) and isinstance(name, str):  # srun was signalled while it started
                attempt.end(Ending("interrupted", signal=stop.signal))
            report_death(self.run, name, ended[name])
            ending = attempt.ending() or self.ending
        if not ending:
            return False
        if len(ended) < len(self.processes):
            self._hurry(ending)
            return False
        stop = attempt.ending("stop")
        if ending.retry and not stop:
            self._restart(ending.retry, str(ending.error))
            return False
        stopped = stop and (ending.status == "interrupted" or ending.retry)
        self.ending = Ending(stop.status, signal=stop.signal) if stop and stopped else ending
        return True

    def _begin(self) -> None:
        retrying(self.run.attempt.begin)
        self.run.attempt.write("topology", dataclasses.asdict(self.topology))
        hardware = {key: getattr(self.topology, key) for key in ("nodes", "size", "device", "backend", "threads")}
        self.run.update(status="running", error=None, signal=None, hardware=hardware)
        self.ended_at: float | None = None
        self.processes = self.start()

    def _hurry(self, ending: Ending) -> None:
        self.ended_at = self.ended_at or time.monotonic()
        waited = time.monotonic() - self.ended_at - ORDERLY_EXIT_S * ending.orderly
        for process in self.processes.values():
            if waited > KILL_AFTER_S or signals.insisted():
                process.kill()
            elif waited > TERMINATE_AFTER_S:
                process.terminate()

    def _restart(self, changes: dict[str, Any], reason: str) -> None:
        adapted = self.run.result().get("adapted", {})
        if adapted | changes == adapted:  # it has not helped
            (self.run.attempt.path / "ending").unlink()
            return self.run.attempt.end(Ending("failed", f"{reason} But {as_overrides(changes)} is set already."))
        self.run.update(adapted=adapted | changes)
        with self.run.log(0).open("a", encoding="utf-8") as log:
            print(f"{reason} Going on with {as_overrides(changes)}.", file=log)
        self._begin()


@contextmanager
def saving_first(active: Collection[Supervisor]) -> Iterator[None]:
    """If the launcher itself cannot go on, its ranks are stopped as by a signal, and so lose nothing."""
    try:
        yield
    except Exception:
        signals.received.append(signal.SIGTERM)
        for supervisor in active:
            for process in (each for name, each in supervisor.processes.items() if isinstance(name, int)):
                process.terminate()
        for supervisor in active:
            with suppress(OSError):
                while not supervisor.poll():
                    time.sleep(0.1)
                supervisor.settle()
        raise


def report_death(run: Run, name: int | str, exit_status: int) -> None:
    """For a rank or launching program that has ended. No effect if anyone has said how the attempt ended."""
    if run.attempt.ending():
        return
    who = f"rank {name} on {socket.gethostname()}" if isinstance(name, int) else name
    if exit_status == -signal.SIGKILL:
        text = f"{who} was killed from outside (SIGKILL). {KILLED_ADVICE}"
    else:
        how = f"died of {signal.Signals(-exit_status).name}" if exit_status < 0 else f"exited with status {exit_status}"
        log = run.log(name)
        end = log.read_bytes()[-20_000:].decode(errors="replace") if log.exists() else ""
        _, crashed, stack = end.partition("Extension modules:")[0].rpartition("Current thread")  # from faulthandler
        lines = (crashed + stack).splitlines()[:25] if crashed else end[-3000:].splitlines()
        text = with_advice("\n".join([f"{who} {how} before the run was done. The end of {log.name}:", *lines[-25:]]))
    run.attempt.end(Ending("failed", run.without_secrets(text)))
