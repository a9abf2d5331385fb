"""What a rank's work is given: its place among the ranks, its device, its run, and the collectives."""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from runner.config.schema import Config
from runner.distributed.devices import Stopwatch
from runner.distributed.heartbeat import Heartbeat
from runner.distributed.rendezvous import FOREVER
from runner.distributed.resolvers import world
from runner.errors import Failure
from runner.runs.folder import Run

ENVELOPE = 4096  # bytes


@dataclass
class Context:
    """Every rank must call each method but `say`, in the same order."""

    run: Run
    config: Config
    device: torch.device
    rank: int  # data-parallel, over all nodes: batches are cut by it
    size: int
    nodes: int
    heartbeat: Heartbeat
    cpu_group: dist.ProcessGroup | None = None  # for the main thread
    checkpoint_group: dist.ProcessGroup | None = None  # for the checkpoint writer's thread
    stopwatch: Stopwatch = field(init=False)  # of the time spent waiting for other ranks' tensors

    micro_batches: int = 1  # of the present batch
    padding: bool = False  # whether the present micro-batch is
    collectives_in_backward: bool = False  # whether the model or task has its own
    needs_whole_gradients: bool = False  # whether a hook reads them
    in_main_first: bool = False
    pid: int = field(default_factory=os.getpid)  # a loader's worker has a copy of this, and no other ranks

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.device)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def mesh(self, replicas: int | None = None) -> DeviceMesh:
        """All ranks in a row, or in `replicas` rows."""
        assert dist.group.WORLD
        if replicas is None:
            return DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        grid = torch.arange(self.size).view(replicas, -1)
        groups: list[Any] = [  # init_device_mesh would give these its own timeout
            dist.new_subgroups_by_enumeration(lines.tolist(), timeout=FOREVER)[0] for lines in (grid.T, grid)
        ]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replicate", "shard"))

    def all_reduce(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=group)
        return tensor

    def all_gather_object[T](self, value: T) -> list[T]:
        """Each rank's `value`, by rank. Small ones take one collective, where PyTorch's takes two."""
        if self.size == 1:
            return [value]
        message = pickle.dumps(value)
        replies = self._all_gather_bytes(len(message).to_bytes(8) + message[: ENVELOPE - 8], ENVELOPE)
        longest = max(int.from_bytes(reply[:8]) for reply in replies)
        whole = longest <= ENVELOPE - 8
        messages = [reply[8:] for reply in replies] if whole else self._all_gather_bytes(message, longest)
        return [pickle.loads(message) for message in messages]

    def gather_object[T](self, value: T) -> list[T]:
        """Each rank's `value` on rank 0, and nothing on the others."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=self.cpu_group)
        return values if self.rank == 0 else []

    def barrier(self) -> None:
        self.all_gather_object(None)

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[Tensor], source: int = 0, group: dist.ProcessGroup | None = None) -> None:
        """In place, and in one collective."""
        if self.size == 1 or not tensors:
            return
        # The widest first, so that each one's bytes start at a multiple of its item size.
        tensors = sorted(tensors, key=lambda tensor: -tensor.element_size())
        flat = torch.cat([tensor.resolve_conj().contiguous().view(-1).view(torch.uint8) for tensor in tensors])
        dist.broadcast(flat, source, group=group)
        if self.rank != source:
            for tensor, part in zip(tensors, flat.split([tensor.nbytes for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.dtype).view(tensor.shape))

    def wait(self, works: Iterable[Any]) -> None:
        """Waiting in this package is what the watchdog takes for waiting on other ranks."""
        for work in works:
            work.wait()

    def _all_gather_bytes(self, message: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(message.ljust(length, b"\0")), dtype=torch.uint8)
        replies = torch.empty(self.size, length, dtype=torch.uint8, device="cpu")
        dist.all_gather(list(replies), own, group=self.cpu_group)
        return [reply.tobytes() for reply in replies.numpy()]


# Only for the two public functions below, which users' code calls without a context.
current: Context | None = None


@contextmanager
def main_first(per_node: bool = False) -> Iterator[None]:
    """Rank 0 runs the block first and the others after it, however long it takes. Every rank must enter it.

    With `per_node`, each node's local rank 0 goes first: for data on a disk of the node's own.
    """
    if current is None or current.in_main_first or current.pid != os.getpid():
        yield
        return
    first = (world().local_rank if per_node else world().rank) == 0
    current.in_main_first = True
    try:
        if not first:
            current.barrier()
        yield
        if first:
            current.barrier()
    finally:
        current.in_main_first = False


@torch.compiler.disable
def gather(tensor: Tensor) -> Tensor:
    """All ranks' tensors joined along dimension 0, in the batch's order. Gradients flow back to each rank.

    Every rank must call it, from within the task or the model.
    """
    if current is None:
        return tensor
    if current.micro_batches > 1:
        raise Failure(
            f"runner.gather needs the whole batch at once, but it is accumulated over {current.micro_batches} passes. "
            "Use train.micro_batch_size=null, with more ranks or a smaller train.batch_size."
        )
    current.collectives_in_backward = True
    return tensor if current.size == 1 else Gather.apply(tensor[:0] if current.padding else tensor, current)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, context: Context) -> Tensor:
        ctx.context, ctx.group = context, context.cpu_group if rows.is_cpu else None
        ctx.sizes = context.all_gather_object(len(rows))
        padded = rows.new_zeros(max(ctx.sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in ctx.sizes]
        dist.all_gather(parts, padded, group=ctx.group)
        return torch.cat([part[:size] for part, size in zip(parts, ctx.sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        summed = ctx.context.all_reduce(gradient.clone(memory_format=torch.contiguous_format), ctx.group)
        return summed.split(ctx.sizes)[ctx.context.rank], None
