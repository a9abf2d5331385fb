"""Batches and outputs as users nest them: in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.distributed import devices


def map_tensors(function: Callable[[Tensor], Any], tree: Any, other: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A copy of `tree`, of the same types, with `function` applied to its tensors and `other` to other leaves."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple) and not isinstance(tree, PackedSequence):  # part of which stays on the host
        items = [map_tensors(function, item, other) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = map_tensors(function, item, other)
        return mapping
    if isinstance(tree, Mapping) and type(tree).__module__ == "builtins":  # a frozendict, or a view of a dict
        return type(tree)({key: map_tensors(function, item, other) for key, item in tree.items()})  # type: ignore[call-arg]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(function, getattr(tree, field.name), other))
        return record
    return other(tree)


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def contents(tree: Any) -> list[bytes]:
    """The bytes of each tensor, array, number and text in `tree`."""
    parts: list[bytes] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            own = leaf.to_local() if hasattr(leaf, "to_local") else leaf  # of a DTensor, this rank's shard
            flat = own.detach().cpu().to_dense().resolve_conj().contiguous().view(-1)
            parts.append(flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, numpy.ndarray) and leaf.dtype != object:
            parts.append(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | numpy.generic):
            parts.append(repr(leaf).encode())
        return leaf

    map_tensors(note, tree, note)
    return parts


def checksum(tree: Any) -> int:
    return zlib.crc32(b"".join(contents(tree)))


def identical(tree: Any, other: Any) -> bool:
    """Whether two batches are alike in types, shapes and values. Objects that cannot tell are not."""
    if isinstance(tree, Tensor | numpy.ndarray) and type(tree) is type(other):
        return (tree.dtype, tree.shape, contents(tree)) == (other.dtype, other.shape, contents(other))
    if isinstance(tree, Mapping) and type(tree) is type(other):
        return list(tree) == list(other) and identical(list(tree.values()), list(other.values()))
    if isinstance(tree, list | tuple) and type(tree) is type(other):
        return len(tree) == len(other) and all(map(identical, tree, other))
    if dataclasses.is_dataclass(tree) and type(tree) is type(other):
        return all(identical(getattr(tree, each.name), getattr(other, each.name)) for each in dataclasses.fields(tree))
    return type(tree) is type(other) and bool((tree == other) is True or (tree == other) is numpy.True_)


def to_device(tree: Any, device: torch.device) -> Any:
    """Objects of other kinds, such as a batch of graphs, move by their own `to`."""
    if device.type == "cpu":  # new containers all the same: a task may take keys out, and another phase follow
        return map_tensors(lambda tensor: tensor, tree)
    return map_tensors(devices.uploader(device), tree, lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf)


def to_host(tree: Any) -> Any:
    """A copy. Half precision is a matter of speed, and most code on the host cannot take it."""

    def copied(tensor: Tensor) -> Tensor:
        half = tensor.is_floating_point() and tensor.element_size() < 4
        return tensor.detach().to("cpu", torch.float32 if half else tensor.dtype, copy=True)

    return map_tensors(copied, tree)
