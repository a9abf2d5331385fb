"""The parent of a rank that mpiexec, srun or torchrun started.

Those programs kill the other ranks when one dies, and do not tell the run which one it was. A parent can.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from runner.launch import programs, signals
from runner.launch.supervisor import report_death
from runner.runs.folder import FINAL, Ending, Run

PATIENCE_S = 2.0


def keep(rank: int, work: Callable[[Callable[[Run], None]], object], run: Run | None = None) -> int:
    """Do `work` in a child and return its exit status. If `run` is not known yet, `work` must tell it."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    signals.install()
    with signals.deferred():
        child = programs.start_function(lambda: work(sender.send))
        assert child.pid
        passed_on, failed_at = 0, None
        while child.exitcode is None:
            run = receiver.recv() if receiver.poll() else run
            for number in signals.received[passed_on:]:
                os.kill(child.pid, number if run else signal.SIGKILL)
                passed_on += 1
            if run and signals.insisted():
                run.attempt.end(Ending("interrupted", signal=signal.SIGINT))
            if run and not failed_at and (signals.received or _is_stopped(child.pid)):  # else spare the file system
                with suppress(OSError):
                    failed_at = time.monotonic() if (ending := run.attempt.ending()) and not ending.orderly else None
            if failed_at and time.monotonic() > failed_at + PATIENCE_S:  # frozen, or it would have left
                child.kill()
            multiprocessing.connection.wait([child.sentinel], 0.2)
        run = receiver.recv() if receiver.poll() else run
        if run is None:
            return 128 + signals.received[0] if signals.received else abs(child.exitcode)
        report_death(run, rank, child.exitcode)
        return _exit_status(run, child.exitcode)


def _is_stopped(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _exit_status(run: Run, of_child: int) -> int:
    topology = run.attempt.read("topology")
    if of_child and topology and not topology["restartable"]:
        # Our exit brings down rank 0's process, which is the supervisor and has the result to write.
        deadline = time.monotonic() + 3 * PATIENCE_S
        while run.result()["status"] not in FINAL and time.monotonic() < deadline:
            time.sleep(0.1)
    return of_child if of_child >= 0 else 128 - of_child
