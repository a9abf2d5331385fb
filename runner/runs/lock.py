"""Who has a folder.

flock is missing, or local to one node, on several cluster file systems. Making a link is atomic on all of them, so
the owner is whoever made the newest `.lock-N`. On its own machine it counts as alive while its process is; from
other machines, while it keeps touching that file.
"""

import atexit
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from runner.errors import Refused
from runner.runs.folder import read_json, shown, write_text

TOUCH_S, LEASE_S = 15, 90
_held: dict[Path, Path] = {}


def acquire(folder: Path, patience_s: float = 0.0) -> None:
    """Hold `folder` until `release` or the end of this process."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_s
    while folder not in _held:
        number = max(_numbers(folder), default=0)
        if _is_alive(folder / f".lock-{number}"):
            if time.monotonic() >= deadline:
                raise still_running(folder)
            time.sleep(0.1)
            continue
        owner = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        owner |= {"started": _started(os.getpid()), "folder": folder.stat().st_ino}
        if write_text(file := folder / f".lock-{number + 1}", json.dumps(owner), first_only=True):
            _held[folder] = file
            (folder / f".lock-{number - 1}").unlink(missing_ok=True)
    _keep_touching()


def release(folder: Path) -> None:
    with suppress(OSError, KeyError):  # then it ends with this process, or with the lease
        write_text(_held.pop(folder), "{}")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    acquire(folder, 2 * LEASE_S)
    try:
        yield
    finally:
        release(folder)


def held_by_another(folder: Path) -> bool:
    return folder not in _held and _is_alive(folder / f".lock-{max(_numbers(folder), default=0)}")


def still_running(folder: Path) -> Refused:
    return Refused(
        f"{shown(folder)} is still queued or running. To stop it: python -m runner cancel {shown(folder)}\n"
        f"If it died on another machine, it is free {LEASE_S} s later."
    )


def _numbers(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else []
    return [int(name[6:]) for name in names if name.startswith(".lock-") and name[6:].isdigit()]


def _is_alive(file: Path) -> bool:
    owner = read_json(file)
    if not owner or owner["folder"] != file.parent.stat().st_ino:  # a copy of a folder is free
        return False
    if owner["machine"] == _machine():
        return bool(_started(owner["pid"]) == owner["started"])
    return time.time() - file.stat().st_mtime < LEASE_S


@cache
def _machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _started(pid: int) -> str | None:
    """When the process began, which tells it from a later one with its number. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]


@cache
def _keep_touching() -> None:
    def touch() -> None:
        while True:
            time.sleep(TOUCH_S)
            for file in list(_held.values()):
                with suppress(OSError):
                    os.utime(file)

    threading.Thread(target=touch, name="lock", daemon=True).start()
    atexit.register(lambda: list(map(release, list(_held))))
