"""A model's repeated blocks: the units of sharding, of activation checkpointing and of compilation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.config.schema import Config
from runner.errors import Refused

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find(model: nn.Module, wanted: list[str] | str) -> dict[str, nn.Module]:
    """The outermost blocks, by name. `wanted` is auto, or holds class names and patterns of module names."""
    if isinstance(wanted, str):
        return dict(_repeated(model, ""))
    found: dict[str, nn.Module] = {}
    for pattern in wanted:
        matches = {
            name: module
            for name, module in model.named_modules()
            if name and _callable(module) and (type(module).__name__ == pattern or fnmatchcase(name, pattern))
        }
        if not matches:
            classes = sorted({type(module).__name__ for module in model.modules() if module is not model})
            raise Refused(f"blocks: {pattern} matches no module. The model's classes are {', '.join(classes)}.")
        found |= matches
    return {name: module for name, module in found.items() if not any(name.startswith(f"{outer}.") for outer in found)}


def checkpoint_activations(model: nn.Module, config: Config) -> None:
    if not config.activation_checkpointing:
        return
    found = find(model, config.blocks)
    if not found:
        raise Refused("activation_checkpointing=true, but the model has no repeated blocks. Name some: blocks=[NAME]")
    for block in found.values():
        # In place, since a wrapper would rename the parameters. A compiled graph updates buffers once anyway.
        guard = bool(list(block.buffers())) and not config.compile
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if guard:
            block.forward = partial(block.forward, context_fn=partial(_buffers_as_they_are, block))


def compiled(function: Any, config: Config) -> Any:
    mode = config.compile if isinstance(config.compile, str) else None
    return torch.compile(function, mode=mode) if config.compile else function


def compile_each(model: nn.Module, config: Config) -> None:
    """In graphs of their own, blocks can send their gradients, or be freed, while the next ones compute."""
    found = find(model, config.blocks)
    inside = {module for block in found.values() for module in block.modules()}
    around = {model.get_submodule(name.rsplit(".", n)[0]) for name in found for n in range(1, name.count(".") + 1)}
    # A loop over such blocks runs uncompiled, and so would the head and the embeddings that are called beside it.
    beside = {c for parent in (model, *around) for c in parent.children() if c not in around and c not in inside}
    for block in found.values():
        block.forward = torch.compiler.disable(compiled(block.forward, config))
    for module in beside if found else ():
        if _callable(module) and size(module.parameters()):
            module.forward = compiled(module.forward, config)


def size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)


def with_sparse_gradients(model: nn.Module) -> list[str]:
    return [name for name, m in model.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]


def refuse_sparse_gradients(model: nn.Module) -> None:
    for name in with_sparse_gradients(model):
        raise Refused(f"{name} has sparse gradients, which need strategy=ddp gpus=1. Or build it with sparse=False.")


def _repeated(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    children = [(name, child) for name, child in parent.named_children() if next(child.parameters(), None) is not None]
    kinds = Counter(type(child) for _, child in children)
    for name, child in children:
        if isinstance(parent, CONTAINERS) and kinds[type(child)] > 1 and _callable(child):
            yield prefix + name, child
        else:
            yield from _repeated(child, f"{prefix}{name}.")


def _callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _buffers_as_they_are(block: nn.Module) -> tuple[Any, Any]:
    """For the forward pass and its recomputation, which must find the same buffers, and not update them again."""
    named = [(module, *entry) for module in block.modules() for entry in module.named_buffers(recurse=False)]
    copies = [buffer.clone() for _, _, buffer in named]

    @contextmanager
    def on_copies() -> Iterator[None]:
        present = [getattr(module, name) for module, name, _ in named]
        for (module, name, _), copy in zip(named, copies, strict=True):
            setattr(module, name, copy)
        try:
            yield
        finally:
            for (module, name, _), buffer in zip(named, present, strict=True):
                setattr(module, name, buffer)

    return nullcontext(), on_copies()
