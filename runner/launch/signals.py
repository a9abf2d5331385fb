"""Signals on the launcher's side, and the tie that ends a child with its parent."""

import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

# SLURM sends USR2 before the time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
PR_SET_PDEATHSIG = 1

received: list[int] = []
_deferred = False
_libc = ctypes.CDLL(None)


class Interrupted(BaseException):
    def __init__(self, signal: int) -> None:
        self.signal = signal


def install() -> None:
    """From now on a stop signal is added to `received` and, unless deferred, raises Interrupted."""
    for number in STOP_SIGNALS:
        signal.signal(number, _receive)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup keeps its meaning
        signal.signal(signal.SIGHUP, _receive)


@contextmanager
def deferred(defer: bool = True) -> Iterator[None]:
    global _deferred
    before, _deferred = _deferred, defer
    try:
        yield
    finally:
        _deferred = before


def insisted() -> bool:
    """Whether the user has pressed Ctrl-C a second time."""
    return signal.SIGINT in received[1:]


@contextmanager
def blocked() -> Iterator[None]:
    """Processes started here hold back stop signals until they call `unblock`, with their handlers ready."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def disregard(*numbers: int) -> None:
    """Like SIG_IGN, except that programs which this process starts do not inherit it."""
    for number in numbers:
        signal.signal(number, lambda *_: None)


def die_with_parent(parent: int | None = None) -> None:
    """Have the kernel kill this process when its parent ends, or now if `parent` has ended already."""
    _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent is not None and os.getppid() != parent:
        os._exit(1)


def exit(status: int) -> NoReturn:
    """Python would wait for ever for a thread that one of the user's imports has started."""
    if any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate()):
        timer = threading.Timer(1.0, os._exit, [status])
        timer.daemon = True
        timer.start()
    gc.freeze()  # or it would first search all of Hydra for garbage
    sys.exit(status)


def _receive(number: int, frame: FrameType | None) -> None:
    received.append(number)
    if not _deferred:
        raise Interrupted(number)
