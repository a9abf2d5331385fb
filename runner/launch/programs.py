"""Starting a child of this process: a function, a rank, or a program such as mpiexec or srun."""

import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from runner.errors import WARNING
from runner.launch import signals
from runner.runs.folder import Run, shown

TRACKER_PATIENCE_S = 45.0
_trackers: list[tuple[Run, "subprocess.Popen[bytes]"]] = []


def module_command(module: str, *arguments: object, python: Sequence[str] = ()) -> list[str]:
    return [*(python or [sys.executable]), "-P", "-m", module, *map(str, arguments)]


def call(name: str, *arguments: Any) -> None:
    """The launcher's side knows a rank's code by its name alone."""
    pkgutil.resolve_name(name)(*arguments)


def start_function(function: Callable[[], object]) -> BaseProcess:
    """Run `function` in a forked child that dies with this process. It begins with stop signals blocked."""
    parent = os.getpid()

    def child() -> None:
        signals.die_with_parent(parent)
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    with signals.blocked():
        process.start()
    return process


def start_program(command: list[str], environment: dict[str, str], log: Path) -> BaseProcess:
    def execute() -> None:
        os.setsid()  # out of the terminal's reach: on Ctrl-C, mpiexec would kill its ranks before they save
        redirect_output(log)
        for number in signals.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signals.unblock()
        os.execvpe(command[0], command, os.environ | environment)

    return start_function(execute)


def redirect_output(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def start_tracker(run: Run, python: Sequence[str] = ()) -> Callable[[], None]:
    """It sends the run's metrics as they come. Returns the function that tells it of their end."""
    with run.log("tracker").open("ab") as log:
        command = module_command("runner.training.trackers", run.path, python=python)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
    _trackers.append((run, process))
    assert process.stdin
    return process.stdin.close


def wait_for_trackers() -> None:
    deadline = time.monotonic() + TRACKER_PATIENCE_S
    while _trackers:
        run, process = _trackers.pop(0)
        while process.poll() is None and time.monotonic() < deadline and not signals.insisted():
            time.sleep(0.05)
        if process.poll() == 0:
            deadline = time.monotonic() + TRACKER_PATIENCE_S
            continue
        process.kill()
        again = f"To send the rest: python -m runner resume {shown(run.path)}"
        print(f"{WARNING}the tracker is behind; see {shown(run.log('tracker'))}. {again}", file=sys.stderr)
