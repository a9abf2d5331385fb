"""Sums among the CPU ranks of one machine. NCCL and MPI use shared memory by themselves; gloo has only TCP."""

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from runner.distributed.context import Context
from runner.runs.topology import Topology

MOST_RANKS = 32  # each opens three files of every other
PIECE = 1 << 19  # bytes that stay in the processor's cache
ALIGNMENT = 64


class SharedMemory:
    """Each rank has a file in memory and two pipes, which the others open. Every rank must call each method."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.context, self.taken, self.scratch = context, 0, torch.empty(PIECE, dtype=torch.uint8)
        # Unlike a file in /dev/shm, it needs no room there, and goes with the last rank however that ends.
        # Portable builds of Python, such as uv's, have no os.memfd_create.
        file, self.pipes = ctypes.CDLL(None).memfd_create(b"gradients", 0), [os.pipe()[0] for _ in range(2)]
        os.set_inheritable(file, False)
        paths = context.all_gather_object([f"/proc/{os.getpid()}/fd/{each}" for each in (file, *self.pipes)])
        os.ftruncate(file, nbytes)
        self.own = torch.from_file(paths.pop(context.rank)[0], shared=True, size=nbytes, dtype=torch.uint8)
        self.files, *self.others_pipes = (
            [os.open(path, os.O_RDWR) for path in kind] for kind in zip(*paths, strict=True)
        )

    @classmethod
    def with_room_for(cls, tensors: Iterable[Tensor], context: Context) -> "SharedMemory | None":
        """None where it is of no use, or the system does not allow it."""
        topology, memory = Topology.of(context.run), None
        local = topology.private and topology.nodes == 1 and topology.size <= MOST_RANKS
        if not local or (topology.device, topology.backend) != ("cpu", "gloo"):
            return None
        with suppress(OSError):
            memory = cls(context, sum(each.nbytes + ALIGNMENT for each in tensors))
        return memory if all(context.all_gather_object(memory is not None)) else None

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        start = -(-self.taken // ALIGNMENT) * ALIGNMENT
        self.taken = start + count * dtype.itemsize
        return self.own[start : self.taken].view(dtype)

    def reduce(self, spans: Iterable[tuple[int | None, Tensor]]) -> None:
        """Sum each part of a tensor from `zeros` onto the rank given with it; for None, onto all."""
        context = self.context
        self._barrier(0)
        for owner, span in spans:
            if owner in (None, context.rank):
                part = span.tensor_split(context.size)[context.rank] if owner is None else span
                for piece in part.split(PIECE // span.element_size()) if len(part) else ():
                    self._add_others(piece, share=owner is None)
        self._barrier(1)

    def _barrier(self, number: int) -> None:
        """With one pipe for both, a quick rank could be counted twice."""
        for pipe in self.others_pipes[number]:
            os.write(pipe, b".")
        missing = self.context.size - 1
        while missing:
            missing -= len(os.read(self.pipes[number], missing))

    def _add_others(self, piece: Tensor, share: bool) -> None:
        # Read and written, not mapped: mapped pages would count as this rank's memory too.
        offset, theirs = piece.data_ptr() - self.own.data_ptr(), self.scratch[: piece.nbytes]
        for file in self.files:
            os.preadv(file, [theirs.numpy().data], offset)
            piece += theirs.view(piece.dtype)
        for file in self.files if share else ():
            os.pwrite(file, piece.view(torch.uint8).numpy().data, offset)
