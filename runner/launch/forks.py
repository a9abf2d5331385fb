"""One clean process that imports torch once, from which every local rank is forked.

The launcher cannot be that process: the user's `imports` may start CUDA or threads, and neither survives a fork.
"""

import multiprocessing
import os
import re
import signal
import tempfile
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from runner.launch import signals

LAUNCHER_VARIABLE = "RUNNER_LAUNCHER_PID"
STRATEGY_VARIABLE = "RUNNER_PRELOAD"
USUAL_STRATEGY = "runner.strategies.ddp.DDP"
NOT_A_USUAL_RUN = re.compile(r"^-(?!m$|-multirun$)|^\W*(cluster|hydra.launcher)|^backend=mpi|^strategy=(?!ddp)")
_context = multiprocessing.get_context("forkserver")
_warming = _on_a_guess = False


def warm_up_on_a_guess(arguments: list[str]) -> None:
    """Let torch's import overlap Hydra's, if the command line looks like that of a usual local run."""
    global _on_a_guess
    if not any(map(NOT_A_USUAL_RUN.search, arguments)):
        warm_up()
        _on_a_guess = True


def drop_guess() -> None:
    """The config says otherwise. No effect once the server has been used."""
    global _warming, _on_a_guess
    if _on_a_guess:
        server: Any = forkserver._forkserver  # type: ignore[attr-defined]  # there is no public way to stop it
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()
        _warming = _on_a_guess = False


def warm_up(strategy: str = USUAL_STRATEGY) -> None:
    """Start importing torch, and the strategy with that `_target_` if it is ours. Only the first call counts."""
    global _warming
    if _warming:
        return
    _warming = True
    make_room_for_sockets()
    os.environ[STRATEGY_VARIABLE] = strategy.rpartition(".")[0] if strategy.startswith("runner.strategies.") else ""
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    _context.set_forkserver_preload(["runner.worker.preload"])
    resource_tracker.ensure_running()  # it would unblock signals if it were started below
    with signals.blocked():
        forkserver.ensure_running()


def make_room_for_sockets() -> None:
    """A socket's path has at most 108 bytes, and multiprocessing puts its own under TMPDIR."""
    if len(os.fsencode(before := tempfile.gettempdir())) > 60:
        tempfile.tempdir = "/tmp"
        util.get_temp_dir()
        tempfile.tempdir = before


def fork(target: Callable[..., object], *args: Any) -> BaseProcess:
    global _on_a_guess
    _on_a_guess = False
    process = _context.Process(target=target, args=args)
    process.start()
    return process


def count_gpus() -> int:
    warm_up()
    receiver, sender = _context.Pipe(duplex=False)
    process = fork(_send_gpu_count, sender)
    sender.close()
    count: int = receiver.recv()
    process.join()
    return count


def _send_gpu_count(sender: Connection) -> None:
    import torch

    sender.send(torch.accelerator.device_count())
