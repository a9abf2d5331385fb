"""Data parallelism: every rank holds the whole model, and gradients are summed bucket by bucket."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.context import Context
from runner.distributed.shared_memory import SharedMemory
from runner.errors import Retry
from runner.strategies import blocks
from runner.strategies.base import Number, Parameters, Strategy

ONE_BUCKET_MB = 1_000_000


class DDP(Strategy):
    """PyTorch's DistributedDataParallel serves one fixed set of parameters, where each phase has its own."""

    def __init__(self, model: nn.Module, context: Context, bucket_mb: float) -> None:
        super().__init__(model, context)
        self.bucket_bytes = bucket_mb * 2**20
        self.reducers: dict[tuple[Tensor, ...], Reducer] = {}
        self.owners: dict[Tensor, int] = {}  # where one rank alone needs a parameter's gradient
        if context.size > 1:
            blocks.refuse_sparse_gradients(model)

    def backward(self, loss: Tensor, weight: Number, parameters: Parameters, last: bool) -> None:
        if self.context.size > 1:
            # Among the backward pass's own collectives, ranks that skip a parameter would send in another order.
            self.reducer(parameters).overlapping = last and not self.context.collectives_in_backward
        super().backward(loss, weight, parameters, last)

    def reduce_gradients(self, parameters: Parameters, count: Number) -> Number:
        return self.reducer(parameters).finish(count) if self.context.size > 1 else count

    def reducer(self, parameters: Parameters) -> "Reducer":
        if (key := tuple(parameters.values())) not in self.reducers:
            self.reducers[key] = Reducer(self.context, key, self.bucket_bytes, self.owners.get)
        return self.reducers[key]


@dataclass
class Bucket:
    flat: Tensor
    parameters: list[Tensor]
    views: list[Tensor]
    spans: list[tuple[int | None, Tensor]]  # `flat`, cut where the rank that needs the sum changes
    ready: set[Tensor] = field(default_factory=set)


class Reducer:
    """Sums one phase's gradients. Buckets go in a fixed order, each as soon as the backward pass has filled it.

    The last also carries the ledger, so that a step takes no other collective.
    """

    def __init__(
        self,
        context: Context,
        parameters: tuple[Tensor, ...],
        bucket_bytes: float,
        owner: Callable[[Tensor], int | None],
    ) -> None:
        self.context, self.parameters, self.owner = context, parameters, owner
        self.overlapping, self.sent, self.works, self.unused = False, 0, list[Any](), list[Tensor]()
        ledger = blank_ledger(parameters, context.device)
        self.shared = SharedMemory.with_room_for((*parameters, ledger), context)
        groups: dict[tuple[torch.dtype, float], list[Tensor]] = {}
        filled = 0
        for parameter in reversed(parameters):  # about the order in which gradients come
            groups.setdefault((parameter.dtype, filled // bucket_bytes), []).append(parameter)
            filled += parameter.nbytes
        *others, last = [sorted(members, key=lambda each: owner(each) or 0) for members in groups.values()]
        ends = [[*last, ledger]] if last[0].dtype == ledger.dtype else [last, [ledger]]
        self.buckets = [self._bucket(members) for members in (*others, *ends)]
        self.buckets[-1].parameters.pop()
        self.ledger = self.buckets[-1].views.pop()
        for number, bucket in enumerate(self.buckets[:-1]):
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, number))

    def finish(self, count: Number) -> Number:
        self.overlapping = False
        with self.context.stopwatch:
            while self.sent < len(self.buckets):
                self._send_next(count)
            if self.shared:
                self.shared.reduce(span for bucket in self.buckets for span in bucket.spans)
            self.context.wait(self.works)
        self.sent, self.works, unused, self.unused = 0, [], self.unused, []
        return read_ledger(self.ledger, self.parameters, unused, self.context.size)

    def _bucket(self, members: list[Tensor]) -> Bucket:
        count = sum(each.numel() for each in members)
        flat = self.shared.zeros(count, members[0].dtype) if self.shared else members[0].new_zeros(count)
        parts = flat.split([each.numel() for each in members])
        views = [
            # With the parameter's strides, as autograd lays gradients out and fused optimizers expect them.
            part.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for part, each in zip(parts, members, strict=True)
        ]
        on_gloo = dist.get_backend() == "gloo" and not self.shared
        if flat.nbytes < 1 << 19 or (on_gloo and not flat.is_cpu):  # one all-reduce is quicker, or all there is
            return Bucket(flat, members, views, [(None, flat)])
        runs = [(owner, sum(each.numel() for each in run)) for owner, run in itertools.groupby(members, self.owner)]
        spans: list[tuple[int | None, Tensor]] = []
        for (owner, _), span in zip(runs, flat.split([size for _, size in runs]), strict=True):
            # Gloo's reduce passes on more than it must once a message is over two of its 1 MiB segments a rank.
            most = (self.context.size << 21) // flat.element_size() if on_gloo and owner is not None else len(flat)
            spans += [(owner, piece) for piece in span.split(most)]
        return Bucket(flat, members, views, spans)

    def _on_gradient(self, number: int, parameter: Tensor) -> None:
        if not self.overlapping:
            return
        if number < self.sent:
            reason = (
                "A weight gets its gradient in several goes, as in reentrant checkpoints, so none can be sent early."
            )
            raise Retry(reason, {"strategy.bucket_mb": ONE_BUCKET_MB})
        self.buckets[number].ready.add(parameter)
        while self.sent < len(self.buckets) - 1 and len((bucket := self.buckets[self.sent]).ready) == len(bucket.views):
            with self.context.stopwatch:
                self._send_next()

    @torch.no_grad()
    def _send_next(self, count: Number = 0.0) -> None:
        bucket = self.buckets[self.sent]
        self.sent += 1
        bucket.ready.clear()
        gradients, views = [], []
        for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
            if (gradient := parameter.grad) is None:
                self.unused.append(parameter)
                view.zero_()
            else:
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                views.append(view)
            parameter.grad = view
        if views:
            torch._foreach_copy_(views, gradients)
        if self.sent == len(self.buckets):
            write_ledger(self.ledger, count, self.parameters, self.unused)
        self.works += [
            dist.all_reduce(span, async_op=True) if owner is None else dist.reduce(span, owner, async_op=True)
            for owner, span in (() if self.shared else bucket.spans)
        ]


# The ledger is what ranks must tell each other besides the gradients: the count, and which parameters had none.


def blank_ledger(parameters: tuple[Tensor, ...], device: torch.device) -> Tensor:
    wide = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
    return torch.zeros(1 + len(parameters), dtype=torch.float64 if wide else torch.float32, device=device)


def write_ledger(ledger: Tensor, count: Number, parameters: tuple[Tensor, ...], unused: list[Tensor]) -> None:
    if unused:
        without = set(unused)
        ledger.copy_(torch.tensor([0.0, *(parameter in without for parameter in parameters)]), non_blocking=True)
    else:
        ledger.zero_()
    ledger[0].fill_(count)


def read_ledger(summed: Tensor, parameters: tuple[Tensor, ...], unused: list[Tensor], ranks: int) -> Tensor:
    """The count. A parameter that no rank used gets no gradient, not zeros, so that the optimizer leaves it alone."""
    if unused:  # otherwise there is no need to wait for the device
        for parameter, votes in zip(parameters, summed[1:].tolist(), strict=True):
            if votes == ranks:
                parameter.grad = None
    return summed[0]
