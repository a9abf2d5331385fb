"""Finding out what an optimizer needs by trying it on toy parameters: whole, split by tensor, and split by row."""

import copy
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.config.targets import parameters_of
from runner.data.seeding import seed_all
from runner.distributed import devices
from runner.strategies.base import Reach

STEPS = 8
# Large enough for those that treat small tensors otherwise, by the number of dimensions.
SHAPES: dict[int, list[tuple[int, ...]]] = {0: [(), ()], 1: [(130,), (6,)], 2: [(130, 132), (6, 4)]}
Outcome = tuple[dict[int, dict[str, Any]], Any]  # each toy's change and state, and the state that is no toy's


class Probe:
    def __init__(self, create: Callable[..., Any], groups: list[dict[str, Any]], device: torch.device) -> None:
        self.create, self.groups, self.device = create, groups, device
        self.toys: list[tuple[int, Tensor]] = []  # each one's group, and its first value followed by its gradients
        generator = torch.Generator().manual_seed(0)
        for number, group in enumerate(groups):
            for ndim in sorted({parameter.ndim for parameter in group["params"]}):
                for shape in SHAPES.get(ndim, [(6, 4, *[3] * (ndim - 2))] * 2):
                    values = torch.randn(1 + STEPS, *shape, generator=generator, dtype=torch.float64)
                    for step in range(1, 1 + STEPS):  # of all sizes, for those that clip
                        values[step] *= 10.0 ** ((step + len(self.toys)) % 5 - 3)
                    self.toys.append((number, values.to(device)))

    @cached_property
    def whole(self) -> Outcome | None:
        return self._try(dict.fromkeys(range(len(self.toys)), ...))

    @cached_property
    def needs_closure(self) -> bool:
        """Whether it fails without one, although its signature does not say so."""
        return self.whole is None and self._try(dict.fromkeys(range(len(self.toys)), ...), closure=True) is not None

    def reach(self) -> Reach:
        """One that cannot be tried gets all tensors, which is right for any."""
        every = range(len(self.toys))
        by_tensor = [dict.fromkeys(every[start::2], ...) for start in (0, 1, len(every))]
        if not self.whole or not all(map(self._agrees, by_tensor)):
            return "all"
        by_row = [
            {n: rows if self.toys[n][1].ndim > 1 else ... for n in every}
            for rows in (slice(0, 2), slice(2, None), slice(0, 0))
        ]
        return "element" if all(map(self._agrees, by_row)) else "tensor"

    def _agrees(self, parts: dict[int, Any]) -> bool:
        if not self.whole or not (outcome := self._try(parts)):
            return False
        for number, rows in parts.items():
            wanted = dict(self.whole[0][number])
            for name, value in wanted.items() if rows is not ... else ():
                if isinstance(value, Tensor) and value.ndim:
                    if value.shape != self.toys[number][1].shape[1:]:  # it could not be stored as a shard
                        return False
                    wanted[name] = value[rows]
            if not _close(outcome[0][number], wanted):
                return False
        return _close(outcome[1], self.whole[1])

    def _try(self, parts: dict[int, Any], closure: bool = False) -> Outcome | None:
        """`parts` has the rows to take of each toy. None if the optimizer cannot work with them."""
        toys = {number: nn.Parameter(self.toys[number][1][0][rows].clone()) for number, rows in parts.items()}
        groups: list[dict[str, Any]] = [
            copy.deepcopy(group | {"params": []})
            | {"params": [toy for n, toy in toys.items() if self.toys[n][0] == number]}
            for number, group in enumerate(self.groups)
        ]

        def give_gradients(step: int) -> Tensor:
            for number, toy in toys.items():
                toy.grad = self.toys[number][1][step][parts[number]].clone()
            return torch.tensor(1.0)

        try:
            with warnings.catch_warnings(action="ignore"):
                seed_all(0, devices.generators(self.device))
                optimizer = self.create(groups)
                getattr(optimizer, "train", list)()
                for step in range(1, 1 + STEPS):
                    give_gradients(step)
                    optimizer.step(
                        *[partial(give_gradients, step)] * (closure and "closure" in parameters_of(optimizer.step))
                    )
                by_number, shared = split_state(optimizer.state_dict())
        except Exception:
            return None
        order = [number for number, _ in sorted(toys.items(), key=lambda item: self.toys[item[0]][0])]
        changes = {n: {"/change": toy.detach() - self.toys[n][1][0][parts[n]]} for n, toy in toys.items()}
        return {n: changes[n] | by_number.get(place, {}) for place, n in enumerate(order)}, shared


def is_standard(state: dict[str, Any]) -> bool:
    return isinstance(state.get("state"), dict) and isinstance(state.get("param_groups"), list)


def split_state(state: dict[str, Any]) -> tuple[dict[int, dict[str, Any]], dict[str, Any]]:
    """Of an optimizer's state_dict: what belongs to each parameter, by its number, and all the rest."""
    if not is_standard(state):
        return {}, state
    numbers = {number for group in state["param_groups"] for number in group["params"]}
    own = {key: value for key, value in state["state"].items() if key in numbers and isinstance(value, dict)}
    groups = [{name: value for name, value in group.items() if name != "params"} for group in state["param_groups"]]
    return own, state | {"state": {k: v for k, v in state["state"].items() if k not in own}, "param_groups": groups}


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_close(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.shape != other.shape or not one.is_floating_point():
            return torch.equal(one, other)
        return bool((one.double() - other.double()).norm() <= 1e-6 * other.double().norm())
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and (one is other or (one == other) is True)
