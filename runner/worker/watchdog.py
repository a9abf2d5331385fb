"""The thread beside each rank's work. It hears stop requests, leaves when the run is over, and notices hangs.

While the ranks keep meeting at their sync points, only rank 0's touches the file system.
"""

import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from runner.distributed.heartbeat import Heartbeat
from runner.distributed.resolvers import Rank
from runner.errors import Failure
from runner.launch import signals
from runner.runs.folder import Ending, Run
from runner.worker import hangs

LEAST_QUIET_S = 1.0


class Watchdog:
    def __init__(self, run: Run, place: Rank) -> None:
        self.run, self.place, self.heartbeat = run, place, Heartbeat()
        self.debugging = False

    def start(self, timeout_s: float, ever_patient: bool) -> None:
        self.judge, self.ever_patient = hangs.Judge(self.run, self.place, timeout_s), ever_patient
        # Python runs a handler only when the main thread gets to it; this pipe tells us at once.
        self.signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signals.disregard(*signals.STOP_SIGNALS)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=_let_go)
        sys.breakpointhook = self.debug
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        signals.unblock()

    def debug(self) -> None:
        """What `breakpoint()` does in a rank."""
        import pdb

        if self.place.size > 1:
            raise Failure("breakpoint() needs a run with one rank: gpus=1.")
        self.debugging = True
        self.run.attempt.write("debugging", True)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))

    def leave(self, status: int) -> NoReturn:
        """End the process here. At the interpreter's own exit, gloo's threads can abort a finished run."""
        with suppress(OSError, ValueError, RuntimeError):
            sys.stdout.flush()
            sys.stderr.flush()
        if rendezvous := sys.modules.get("runner.distributed.rendezvous"):
            with suppress(AttributeError):  # half imported
                rendezvous.clean_up()
        os._exit(status)

    def _watch(self) -> None:
        beat, judge = self.heartbeat, self.judge
        pause = min(0.1 if self.place.rank == 0 else 0.25, judge.period)
        idle, ticks = 0.0, -1
        quiet, usual, syncs = 0.0, 0.0, 0  # the time since the last sync point, and between the two before
        while True:
            # Counted in pauses, not by the clock: a suspended job has not hung.
            idle, ticks = idle + pause if ticks == beat.ticks and not self.debugging else 0.0, beat.ticks
            if syncs != beat.syncs:
                quiet, usual, syncs = 0.0, max(quiet, usual / 2) * bool(syncs), beat.syncs
            quiet += pause
            with suppress(OSError):  # a full disk or a hiccup of the file system is for the work to report
                unusual = not syncs or quiet > min(max(LEAST_QUIET_S, 3 * usual), judge.period)
                if unusual or beat.stop or self.place.rank == 0:
                    self._obey()
                if judge.due(pause) and (not syncs or quiet >= judge.period):
                    state = {"host": socket.gethostname(), "step": beat.step, "ticks": ticks, "idle": idle}
                    judge.consider(state | {"activity": beat.activity, "patient": beat.patient and self.ever_patient})
            if select.select([self.signals], [], [], pause)[0]:
                for number in set(os.read(self.signals, 64)).intersection(signals.STOP_SIGNALS):
                    beat.stop = beat.stop or Ending("interrupted", signal=number)

    def _obey(self) -> None:
        attempt, beat = self.run.attempt, self.heartbeat
        if self.place.rank == 0:
            beat.stop = beat.stop or attempt.ending("stop")
        if beat.stop and (not beat.unsaved or self.debugging):
            attempt.end(Ending("interrupted", signal=beat.stop.signal))
        if (ending := attempt.ending()) and not ending.orderly:
            self.leave(128 + ending.signal if ending.signal else 1)


def _let_go() -> None:
    """In a process that the rank forks: its signals are not ours, and SIGTERM ends it as usual."""
    with suppress(ValueError):  # forked from another thread
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
