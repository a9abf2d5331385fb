"""Errors whose message says it all. They are shown without a traceback."""

import difflib
import errno
import json
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

WARNING = "runner: "  # a line of rank 0 that begins so is shown even with verbose=false
INSTALL_MPI = (
    'Install with: pip install mpi4py (the extra "[mpi]"), and load your site\'s MPI module '
    "or, if there is none, pip install mpich"
)
MEMORY_ADVICE = (
    "Memory ran out. Keys that help: train.micro_batch_size (auto, on GPUs), precision=bf16, "
    "activation_checkpointing=true, strategy=zero1 or strategy=fsdp."
)
KILLED_ADVICE = (
    "That is usually the out-of-memory killer. Keys that help: a smaller train.micro_batch_size, "
    "fewer train.workers, strategy=fsdp, and on SLURM cluster.mem_gb."
)
ADVICE = {
    r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory": MEMORY_ADVICE,
    r"MPI_Init|Invalid MPI type": "On SLURM, try cluster.mpi=pmi2 or pmix; `srun --mpi=list` shows the choices.",
    r"DataLoader worker .* Killed": KILLED_ADVICE,
    r"Expected more than 1 value per channel": (
        "BatchNorm got one sample. Use train.drop_last=true, or give each pass at least two samples."
    ),
}
PASSING = (errno.ESTALE, errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.ETIMEDOUT)


class Refused(ValueError):
    """The request cannot be carried out as it was typed or configured."""


class Failure(RuntimeError):
    """A run cannot go on, for a reason that the runner found itself."""


class Retry(Failure):
    """A run cannot go on as it is, but can in fresh ranks with these config keys changed."""

    def __init__(self, reason: str, changes: dict[str, Any]) -> None:
        super().__init__(reason)
        self.changes = changes


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    close = difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""


def with_advice(text: str) -> str:
    return "\n".join([text, *(words for pattern, words in ADVICE.items() if re.search(pattern, text))])


def as_overrides(changes: dict[str, Any]) -> str:
    def typed(key: str, value: Any) -> str:
        text = f"{key}={json.dumps(value, separators=(',', ':'))}"
        return f"'{text}'" if isinstance(value, list) else text

    return " ".join(typed(key, value) for key, value in changes.items())


def retrying[T](function: Callable[[], T], seconds: float = 3.0) -> T:
    """Outlast a stale handle or a disk that is full for a moment."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return function()
        except OSError as error:
            if error.errno not in PASSING or time.monotonic() > deadline:
                raise
            time.sleep(0.25)
