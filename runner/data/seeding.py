"""Every random draw is seeded by what it is for, never by the rank, the worker or what was drawn before."""

import gc
import hashlib
import inspect
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy
import torch

GLOBAL_GENERATORS = (random.random.__self__, numpy.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)
LEAVES = (str, bytes, int, float, types.NoneType, types.ModuleType, numpy.ndarray, torch.Tensor, random.SystemRandom)
LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())
DEEPEST, LOOKED_AT_FIRST = 24, 64


def seed_of(*purpose: int | str) -> int:
    """The first four bytes of the BLAKE2b hash of a text such as "0/train/3/17"."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, purpose)).encode()).digest()[:4])


def seed_all(seed: int, of_torch: Sequence[torch.Generator] = (torch.default_generator,)) -> None:
    # torch.manual_seed visits every kind of accelerator, at ten times the cost.
    for generator in of_torch:
        generator.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def watched[T](function: Callable[[], T], seed: Callable[[], object], others: Iterable[Any]) -> tuple[T, set[Any]]:
    """What `function` gives after `seed()`, and which of the global generators and the `others` it drew from."""
    generators = list(dict.fromkeys((*GLOBAL_GENERATORS, *others)))
    seed()
    unmoved = _next_draws(generators)
    seed()
    returned, draws = function(), zip(generators, unmoved, _next_draws(generators), strict=True)
    return returned, {generator for generator, before, after in draws if before != after}


def _next_draws(generators: Iterable[Any]) -> list[float]:
    return [
        torch.rand((), generator=each, device=each.device, dtype=torch.float64).item()
        if isinstance(each, torch.Generator)
        else each.random()
        for each in generators
    ]


class Insides:
    """The generators that a dataset, sampler or task keeps, and its parts that want to hear of the epoch."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.search()

    def search(self) -> bool:
        """Returns whether there are other generators than before."""
        before = getattr(self, "generators", [])
        self.generators: list[Any] = []
        self.with_epochs: list[Any] = []
        self.with_state: list[Any] = []
        self._visit(self.root, {id(each) for each in GLOBAL_GENERATORS}, 0, False)
        return list(map(id, before)) != list(map(id, self.generators))

    def seed(self, seed: int, *, and_global: bool = True) -> None:
        if and_global:
            seed_all(seed)
        for number, generator in enumerate(self.generators):
            own = seed_of(seed, number)
            if isinstance(generator, numpy.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own)

    def set_epoch(self, epoch: int) -> None:
        for part in reversed(self.with_epochs):  # a wrapper that passes it on has the last word
            part.set_epoch(epoch)
        if self.with_epochs:
            self.search()

    def _visit(self, item: Any, seen: set[int], depth: int, saved: bool) -> bool:
        """Returns whether anything was found. `saved`: whether an outer part's state_dict covers this one."""
        if isinstance(item, LEAVES) or id(item) in seen or depth > DEEPEST:
            return False
        seen.add(id(item))
        if isinstance(item, GENERATORS):
            self.generators.append(item)
            return True
        kind = type(item)
        if str(kind.__module__).startswith("runner.") and not kind.__module__.startswith("runner.zoo"):
            return False
        stateful = (
            hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not isinstance(item, torch.nn.Module)
        )
        self.with_epochs += [item] * hasattr(kind, "set_epoch")
        self.with_state += [item] * (stateful and not saved)
        if stateful and isinstance(item, torch.utils.data.IterableDataset) and not _is_the_users(kind):
            return True  # a library's stream looks after its own generators
        found = stateful or hasattr(kind, "set_epoch")
        for number, part in enumerate(_parts(item)):
            if number == LOOKED_AT_FIRST and not found and isinstance(item, list | tuple | dict | set):
                if len(item) > 10 * LOOKED_AT_FIRST:  # these are samples
                    break
            found |= self._visit(part, seen, depth + 1, saved or stateful)
        return found


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple | dict):
        return item.values() if isinstance(item, dict) else item
    if inspect.isclass(item):
        return [value for kind in item.__mro__ if _is_the_users(kind) for value in vars(kind).values()]
    if inspect.isfunction(item):
        named = _named(item.__code__.co_names, item.__globals__) if _is_the_users(item) else []
        return [item.__closure__, item.__defaults__, *named]
    if inspect.isframe(item) or inspect.iscode(item):
        return []
    return gc.get_referents(item)


def _named(names: Sequence[str], *scopes: dict[str, Any]) -> Iterator[Any]:
    """What a function's names mean in the first scope, and in the user's modules among that, as in `tools.jitter`."""
    for value in [scopes[0].get(name) for name in names]:
        if isinstance(value, LAZY_IMPORT):
            with suppress(ImportError):  # of a library that only another branch needs
                value = value.resolve()
        if not inspect.ismodule(value):
            yield value
        elif _is_the_users(value) and not any(vars(value) is scope for scope in scopes):
            yield from _named(names, vars(value), *scopes)


def _is_the_users(definition: Any) -> bool:
    module = definition if inspect.ismodule(definition) else sys.modules.get(str(definition.__module__))
    file = getattr(module, "__file__", None) or LIBRARIES[0]
    return (
        not file.startswith(LIBRARIES)
        and "-packages/" not in file
        and module is not None
        and module.__name__.partition(".")[0] != "runner"
    )
