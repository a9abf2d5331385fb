"""Output that cannot stop a run: not when it is closed, unread, full or in another encoding."""

import io
import os
import queue
import select
import sys
import threading
from contextlib import suppress
from typing import Any

MOST_WAITING = 10_000  # writes; what a reader leaves unread beyond that is dropped
_waiting: "queue.Queue[tuple[int, bytes]]" = queue.Queue(MOST_WAITING)
_owner: int | None = None  # the process that has the thread


class Forgiving(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def write(self, data: Any) -> int:
        if _owner == os.getpid():
            with suppress(queue.Full):
                _waiting.put((self.descriptor, bytes(data)), block=False)
        else:
            _write(self.descriptor, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.descriptor

    def isatty(self) -> bool:
        return os.isatty(self.descriptor)


def forgive() -> None:
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.BufferedWriter(Forgiving(number)), "utf-8", "backslashreplace", line_buffering=True)
        for number in (1, 2)
    )


def never_block() -> None:
    """From now on a thread does this process's writing."""
    global _owner
    if _owner is None:
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
        forgive()
        _owner = os.getpid()
        threading.Thread(target=_keep_writing, name="console", daemon=True).start()


def drain() -> None:
    global _owner
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if _owner == os.getpid():
        _waiting.join()
        _owner = None  # a traceback may follow, with no thread left to write it


def _keep_writing() -> None:
    while True:
        _write(*_waiting.get())
        _waiting.task_done()


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            select.select([], [descriptor], [])
            data = data[os.write(descriptor, data) :]
