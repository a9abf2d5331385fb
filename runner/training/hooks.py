"""Code that runs on every rank around each update: the user's hooks, and the moving average."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.seeding import Insides, seed_all, seed_of
from runner.distributed import devices
from runner.distributed.context import Context
from runner.strategies.base import Strategy, local
from runner.training.progress import Progress


class Hooks:
    """A hook gets a model of whole tensors, unless it has `sharded = True`. Every rank must call each method."""

    def __init__(self, hooks: list[Any], context: Context, strategy: Strategy, progress: Progress) -> None:
        self.context, self.strategy, self.progress = context, strategy, progress
        self.insides = Insides(hooks)
        self.before: list[tuple[Callable[[nn.Module], Any], bool]] = []
        self.after: list[tuple[Callable[[nn.Module], Any], bool]] = []
        for hook in hooks:
            sharded = getattr(getattr(hook, "func", hook), "sharded", False)
            self.before += [(hook.before_step, sharded)] if hasattr(hook, "before_step") else []
            after = getattr(hook, "after_step", hook)
            self.after += [(after, sharded)] if callable(after) else []

    def before_step(self) -> None:
        if self.before:
            self._call(self.before, "before")

    def after_step(self) -> None:
        if self.after:
            self._call(self.after, "after")

    @torch.no_grad()
    def _call(self, hooks: list[tuple[Callable[[nn.Module], Any], bool]], when: str) -> None:
        seed_all(
            seed := seed_of(self.context.config.seed, when, self.progress.step), devices.generators(self.context.device)
        )
        self.insides.seed(seed, and_global=False)
        for hook, sharded in hooks:
            with nullcontext() if sharded else self.strategy.unsharded():
                hook(self.strategy.model)


class EMA:
    """Each rank averages the part of the weights that it holds."""

    sharded = True

    def __init__(self, parameters: dict[str, Tensor], decay: float) -> None:
        self.parameters, self.decay = parameters, decay
        self.reset()

    def reset(self) -> None:
        self.average = {
            name: each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True)
            for name, each in self.parameters.items()
        }
        self.own = [local(each) for each in self.average.values()]

    def after_step(self, model: nn.Module) -> None:
        weights = [local(each) for each in self.parameters.values()]
        torch._foreach_lerp_(
            self.own,
            [w if w.dtype == a.dtype else w.to(a.dtype) for w, a in zip(weights, self.own, strict=True)],
            1 - self.decay,
        )

    def state_dict(self) -> dict[str, Any]:
        return dict(self.average)

    def destinations(self, stored: dict[str, Any]) -> dict[str, Any]:
        self.reset()  # from the weights just loaded, for those that had no average
        return {name: each for name, each in self.average.items() if name in stored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It was read in place."""
