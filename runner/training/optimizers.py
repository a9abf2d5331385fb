"""A phase's optimizers from their config node: parameter groups, this rank's part, and state by parameter name."""

import copy
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW

from runner.checkpoint.state import Exclusive
from runner.config import targets
from runner.config.schema import Node
from runner.config.typed import as_number
from runner.data.seeding import seed_all, seed_of
from runner.distributed import devices
from runner.distributed.context import Context
from runner.errors import Failure, Refused
from runner.strategies import blocks
from runner.strategies.base import Parameters, Reach, Strategy
from runner.training import fused, probe

Group = dict[str, Any]  # as PyTorch's, with names for "params", and a "label"
OF_THE_MACHINE = ("params", "fused", "foreach", "capturable")  # settings of a group that are not the experiment's
CHOOSING = ("match", "ndim")


def matching(names: Iterable[str], patterns: str | list[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) for p in ([patterns] if isinstance(patterns, str) else patterns))
    ]


def build(key: str, node: Node, parameters: Parameters, context: Context, strategy: Strategy) -> dict[str, "Optimizer"]:
    """By their keys. Each parameter is in the first of `groups` that it matches, or else in a default group."""
    arguments = dict(node)
    no_decay, named = arguments.pop("no_decay", False), arguments.pop("groups", None) or {}
    if not isinstance(named, dict) or not all(
        isinstance(each, dict) and each.keys() & CHOOSING for each in named.values()
    ):
        raise Refused(f"{key}.groups must look like {{head: {{match: 'head.*', lr: 0.1}}}}.")
    left, nodes, groups = dict(parameters), {key: arguments}, dict[str, list[Group]]({key: []})
    for label, options in dict[str, Node](named, **{"": {}}).items():
        members = [
            n for n in matching(left, options.get("match", "*")) if options.get("ndim", left[n].ndim) == left[n].ndim
        ]
        if label and not members:
            chosen = " with ndim=".join(str(options[each]) for each in CHOOSING if each in options)
            raise Refused(
                f"{key}.groups.{label}: {chosen} matches no parameter. There are: {', '.join(list(parameters)[:8])}."
            )
        settings = {name: as_number(value) for name, value in options.items() if name not in CHOOSING}
        owner, spares = key, no_decay
        if "_target_" in settings:  # from its own keys alone
            owner, spares = f"{key}.groups.{label}", settings.pop("no_decay", False)
            nodes[owner], groups[owner], settings = settings, [], {}
        spared = [name for name in members if spares and left[name].ndim < 2]  # biases and norms
        decayed = [name for name in members if not (spares and left[name].ndim < 2)]
        both = [settings | {"params": decayed}, settings | {"params": spared, "weight_decay": 0.0}]
        groups[owner] += [group | {"label": label} for group in both if group["params"]]
        for name in members:
            del left[name]
    optimizers = {
        own: Optimizer(own, nodes[own], each, parameters, context, strategy) for own, each in groups.items() if each
    }
    if len(optimizers) > 1 and (closed := [each for each in optimizers.values() if each.needs_closure]):
        raise Refused(
            f"{closed[0].key} evaluates the loss itself, and cannot share a step. Give it a phase of its own."
        )
    return optimizers


class Optimizer:
    """The user's optimizer, on the tensors that the strategy gives this rank. Every rank must call each method."""

    def __init__(
        self, key: str, node: Node, groups: list[Group], parameters: Parameters, context: Context, strategy: Strategy
    ) -> None:
        self.key, self.groups, self.context = key, groups, context
        self.parameters = {name: parameters[name] for group in groups for name in group["params"]}
        self.bound = targets.factory(key, node)
        self.is_pytorchs = getattr(self.bound.func, "__module__", "").startswith("torch.optim.")
        self.partition = strategy.partition(self.parameters, lambda: self.reach)
        tensors = self.partition.tensors
        own = [group | {"params": [tensors[name] for name in group["params"] if name in tensors]} for group in groups]
        is_fused = self._is_fusable() and not blocks.with_sparse_gradients(strategy.model)
        self.inner: Any = targets.call(key, self.bound, own, **{"fused": True} if is_fused else {})
        self.is_fused_adam = is_fused and isinstance(self.inner, Adam)
        for group in groups:
            for name in group.keys() - self.inner.defaults.keys() - {"params", "label", "weight_decay"}:
                raise Refused(f"{key}.groups.{group['label']}.{name}: {type(self.inner).__name__} has no such setting.")
        if is_fused and isinstance(self.inner, SGD):
            # Fused SGD fails when a parameter gets its first gradient late. Zeros give the same first step.
            for tensor in (each for group in self.inner.param_groups if group["momentum"] for each in group["params"]):
                self.inner.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
        closure = targets.parameters_of(self.inner.step).get("closure")
        self.calls_closure_first = bool(closure and closure.default is closure.empty)
        self.needs_closure = self.calls_closure_first or (not self.is_pytorchs and self.probe.needs_closure)
        self.has_modes = hasattr(self.inner, "train") and hasattr(self.inner, "eval")
        self.set_mode(training=True)

    @cached_property
    def probe(self) -> probe.Probe:
        examples = [group | {"params": [self.parameters[name] for name in group["params"]]} for group in self.groups]
        return probe.Probe(self.bound, examples, self.context.device)

    @cached_property
    def reach(self) -> Reach:
        reach = "element" if self.bound.func in (SGD, Adam, AdamW) else self.probe.reach()
        if reach == "all":
            name = getattr(self.bound.func, "__name__", self.key)
            self.context.say(f"{name} needs all of its tensors together, so every rank holds its whole state.")
        return reach

    def rates(self) -> list[tuple[str, Any]]:
        return [
            (group.get("label", ""), group["lr"]) for group in self.inner.param_groups if group.get("lr") is not None
        ]

    def step(self, step: int, closure: Callable[[], Tensor] | None = None) -> None:
        """`closure` gives the model the gradients of the whole batch, and returns its loss."""

        def evaluate() -> Tensor:
            assert closure
            self.partition.after_update()
            loss = closure()
            self.partition.before_update()
            self._seed(step)
            return loss

        if closure and not self.calls_closure_first:  # as SAM, which expects the first gradients to be there
            closure()
        self.partition.before_update()
        self._seed(step)
        if closure:
            self.inner.step(evaluate)
        elif not (self.is_fused_adam and fused.step(self.inner)):
            self.inner.step()
        self.partition.after_update()

    @torch.no_grad()
    def set_mode(self, training: bool) -> None:
        """A schedule-free optimizer moves the weights to another point for evaluation."""
        if self.has_modes:
            self.partition.before_update()
            self.inner.train() if training else self.inner.eval()
            self.partition.after_update()

    def state_dict(self) -> dict[str, Any]:
        by_number, shared = probe.split_state(self.inner.state_dict())
        names, state = self._names(), dict[str, Any]({"/shared": shared})
        for number, values in by_number.items():
            for field, value in values.items():
                value = self.partition.for_checkpoint(names[number], value)
                state[f"{names[number]}/{field}"] = Exclusive(value) if self.partition.exclusive else value
        return state

    def destinations(self, stored: dict[str, Any]) -> dict[str, Any]:
        wanted = {}
        for key, like in stored.items():
            if (name := key.rpartition("/")[0]) not in self.parameters:
                raise Failure(f"the checkpoint has optimizer state for {name}, which {self.key} does not train.")
            if (tensor := self.partition.tensors.get(name)) is None:
                continue
            wanted[key] = like
            if like is not None and like.ndim and like.shape == self.parameters[name].shape:  # then it is sharded alike
                wanted[key] = self.partition.for_checkpoint(name, torch.empty_like(tensor, dtype=like.dtype))
        return wanted

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, fresh = copy.deepcopy(state.pop("/shared")), self.inner.state_dict()
        numbers = {name: number for number, name in enumerate(self._names())}
        by_number: dict[int, dict[str, Any]] = {}
        for key, value in state.items():
            name, _, field = key.rpartition("/")
            if name in numbers:
                by_number.setdefault(numbers[name], {})[field] = (
                    value.to_local() if isinstance(value, DTensor) else value
                )
        if probe.is_standard(fresh):
            saved["state"] = fresh["state"] | saved["state"] | by_number
            pairs = zip(fresh["param_groups"], saved["param_groups"], strict=True)
            saved["param_groups"] = [
                own | {k: v for k, v in old.items() if k not in OF_THE_MACHINE} for own, old in pairs
            ]
        self.inner.load_state_dict(saved)
        for name, number in () if self.is_pytorchs else numbers.items():  # it casts all state to the parameter's type
            loaded = self.inner.state.get(self.partition.tensors[name], {})
            for field, value in by_number.get(number, {}).items():
                if isinstance(value, Tensor) and isinstance(loaded.get(field), Tensor):
                    loaded[field] = value.to(loaded[field].device)

    def _names(self) -> list[str]:
        """In the order in which a state_dict numbers the tensors."""
        names: dict[Tensor, str] = {tensor: name for name, tensor in self.partition.tensors.items()}
        return [names[tensor] for group in self.inner.param_groups for tensor in group["params"]]

    def _seed(self, step: int) -> None:
        if not self.is_pytorchs:  # it may draw noise, which must be the same on all ranks
            seed_all(seed_of(self.context.config.seed, "optimizer", step), devices.generators(self.context.device))

    def _is_fusable(self) -> bool:
        settings = [self.bound.keywords, *self.groups]
        return (
            self.bound.func in (Adam, AdamW, SGD)
            and not any({"fused", "foreach", "differentiable", "dampening"}.intersection(given) for given in settings)
            and all(each.is_floating_point() and each.is_contiguous() for each in self.parameters.values())
        )
