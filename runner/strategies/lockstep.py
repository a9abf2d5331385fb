"""Keeps ranks in step through blocks that are sharded alone.

Each call of such a block is a collective. Ranks that call different blocks of one shape, such as two experts,
would mix their weights without any error. So a block stays alone only while every pass calls it in one order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.data import trees
from runner.distributed.context import Context

END = ""


class Tie(torch.autograd.Function):
    """The loss, with other tensors attached so that the backward pass visits them. They get no gradient from it."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * ctx.others


class Lockstep:
    def __init__(
        self,
        units: dict[str, nn.Module],
        context: Context,
        irregular: Callable[[set[str]], Exception],
        differentiated: Callable[[], Exception],
    ) -> None:
        """Must come after sharding, so that its hooks run before FSDP's."""
        self.context, self.irregular, self.differentiated = context, irregular, differentiated
        self.orders: dict[Any, list[str]] = {}  # for each kind of pass
        self.calls: list[str] = []
        self.outputs: list[Tensor] = []
        self.kind: Any = None
        self.needed, self.active = bool(units), False
        for name, unit in units.items():
            unit.register_forward_pre_hook(partial(self._before, name), prepend=True)
            unit.register_forward_hook(self._after, prepend=True)

    def begin(self, kind: tuple[Any, ...]) -> None:
        self.kind, self.active, self.calls, self.outputs = tuple(map(id, kind)), self.needed, [], []

    def end(self) -> None:
        self._before(END)
        self.orders.setdefault(self.kind, self.calls)
        self.active = False

    def tied(self, loss: Tensor) -> Tensor:
        """A block whose output one rank drops must still take part in that rank's backward pass."""
        outputs, self.outputs = self.outputs, []
        return Tie.apply(loss, *outputs) if outputs else loss

    @torch.compiler.disable
    def _before(self, name: str, *_: object) -> None:
        if not self.active:
            return
        # The first pass asks the other ranks. Later ones need only do as the first did.
        order = self.orders.get(self.kind)
        names = {name, order[len(self.calls)]} if order else set(self.context.all_gather_object(name))
        if len(names) > 1:
            raise self.irregular(names - {END})
        self.calls.append(name)

    @torch.compiler.disable
    def _after(self, unit: nn.Module, inputs: object, output: Any) -> Any:
        if not (self.active and torch.is_grad_enabled()):
            return None
        return trees.map_tensors(self._keep, output)

    def _keep(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            # An in-place operation on a view would drop the hook that gathers the block for its backward pass.
            tensor = tensor.clone() if tensor._is_view() else tensor
            self.outputs.append(tensor)
            tensor.register_hook(self._on_gradient)
        return tensor

    def _on_gradient(self, gradient: Tensor | None) -> None:
        # A derivative that the task takes is part of its forward pass. FSDP would take it for the backward pass,
        # and free weights that the true one needs.
        if self.active:
            raise self.differentiated()
