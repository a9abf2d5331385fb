"""ZeRO stage 1: as DDP, but each parameter's optimizer state is on one rank, its owner."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed import devices
from runner.distributed.context import Context
from runner.strategies import blocks
from runner.strategies.base import LARGE_MODEL, Parameters, Partition, Reach, bit_sum, norm, share_out, versions
from runner.strategies.ddp import DDP

SENT_ALONE = 1 << 18  # bytes; smaller tensors are joined for their broadcast
CHECKED_UPDATES = 2


class ZeRO1(DDP):
    """A gradient is summed only on its owner, which saves a quarter of the traffic. Other ranks hold no true one."""

    def __init__(self, model: nn.Module, context: Context, bucket_mb: float) -> None:
        super().__init__(model, context, bucket_mb)
        self.loads = [0] * context.size
        self.assigned: dict[Tensor, int] = {}
        self.needed_by_all: set[Tensor] = set()
        self.partitions: list[Owned] = []
        if context.device.type == "cpu" and blocks.size(model.parameters()) >= LARGE_MODEL:
            devices.keep_freed_host_memory(False)

    def partition(self, parameters: Parameters, reach: Callable[[], Reach]) -> Partition:
        if self.context.size > 1 and reach() == "all":
            self.needed_by_all.update(parameters.values())
        elif self.context.size > 1:
            sizes = {name: each.nbytes for name, each in parameters.items() if each not in self.assigned}
            self.assigned |= {parameters[name]: rank for name, rank in share_out(sizes, self.loads).items()}
            self.partitions.append(Owned(parameters, self.assigned, self.context))
        self.owners.clear()
        if not self.context.needs_whole_gradients:
            self.owners |= {each: rank for each, rank in self.assigned.items() if each not in self.needed_by_all}
        return self.partitions[-1] if self.context.size > 1 and reach() != "all" else Partition(parameters)

    def gradients(self, parameters: Parameters) -> list[Tensor]:
        rank = self.context.rank
        return [p.grad for p in parameters.values() if p.grad is not None and self.owners.get(p, rank) == rank]

    def grad_norm(self, parameters: Parameters) -> Tensor:
        own = [p.grad for p in parameters.values() if p.grad is not None and self.owners.get(p, 0) == self.context.rank]
        return self.context.all_reduce(norm(own, self.context.device).square()).sqrt()

    def replicas(self) -> dict[str, tuple[int, Tensor]]:
        before_updates = {name: (0, sums) for each in self.partitions for name, sums in each.overwritten.items()}
        return super().replicas() | {f"{name}, as the task left it,": entry for name, entry in before_updates.items()}


class Owned(Partition):
    exclusive = True

    def __init__(self, parameters: Parameters, owners: dict[Tensor, int], context: Context) -> None:
        super().__init__({name: each for name, each in parameters.items() if owners[each] == context.rank})
        self.parameters, self.context = parameters, context
        self.alone = [(p, owners[p]) for p in parameters.values() if p.nbytes >= SENT_ALONE and p.is_contiguous()]
        self.joined: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        for parameter in parameters.values():
            if parameter.nbytes < SENT_ALONE or not parameter.is_contiguous():
                self.joined.setdefault((owners[parameter], parameter.dtype), []).append(parameter)
        self.buffers = []
        for (owner, _), members in self.joined.items():
            flat = members[0].new_empty(sum(each.numel() for each in members))
            views = [
                part.view(p.shape) for part, p in zip(flat.split([p.numel() for p in members]), members, strict=True)
            ]
            self.buffers.append((owner, flat, views, members))
        # The owner's broadcast would hide it if ranks wrote different values into a parameter.
        self.overwritten = {name: torch.zeros((), dtype=torch.int64, device=context.device) for name in parameters}
        self.versions: list[int] = []
        self.updates = 0

    def before_update(self) -> None:
        self.updates, now = self.updates + 1, versions(self.parameters.values())
        for number, (name, parameter) in enumerate(self.parameters.items()):
            if self.updates <= CHECKED_UPDATES or now[number] != self.versions[number]:
                self.overwritten[name] += bit_sum(parameter)

    @torch.no_grad()
    def after_update(self) -> None:
        with self.context.stopwatch:
            for owner, _, views, members in self.buffers:
                if owner == self.context.rank:
                    torch._foreach_copy_(views, members)
            sent = [*self.alone, *((flat, owner) for owner, flat, _, _ in self.buffers)]
            self.context.wait([dist.broadcast(tensor.detach(), owner, async_op=True) for tensor, owner in sent])
            for owner, _, views, members in self.buffers:
                if owner != self.context.rank:
                    torch._foreach_copy_(members, views)
        self.versions = versions(self.parameters.values())
