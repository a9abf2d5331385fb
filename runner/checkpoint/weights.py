"""Reading `weights=` into a model, which may be sharded already."""

import json
import pickle
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from runner.checkpoint.state import ModelState
from runner.errors import Refused
from runner.strategies.base import local, rows

Source = dict[str, tuple[list[int], Callable[[], Tensor]]]  # by name: the shape, and how to map the tensor
IN_A_FOLDER = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")


@torch.no_grad()
def load_into(model: nn.Module, weights: str, skip: list[str]) -> None:
    """Files are mapped, so each rank reads only its own rows."""
    source = _open(Path(weights))
    entries, aliases = ModelState(model).entries()
    spellings = {name: [name] for name, value in entries.items() if isinstance(value, Tensor)}
    for alias, name in aliases.items():
        spellings[name].append(alias)
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in (*entries, *aliases, *source)):
            raise Refused(f"weights_skip: {pattern} matches nothing. The model has {', '.join(list(entries)[:6])}, ...")

    def skipped(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in skip)

    wanted = {name: names for name, names in spellings.items() if not any(map(skipped, names))}
    # A Hugging Face file often holds the base model alone, and a model with a head has that under a prefix.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    if base != "." and not any(key.startswith(base) for key in source):
        source = {base + key if base + key in (*entries, *aliases) else key: each for key, each in source.items()}
    prefix = _prefix(weights, list(wanted.values()), source)
    for name, names in wanted.items():
        key, shape = next((prefix + each for each in names if prefix + each in source), None), list(entries[name].shape)
        if key is None or source[key][0] != shape:
            there = (
                f"{source[key][0]} in the file"
                if key
                else f"not in the file, which has {', '.join(list(source)[:4])}, ..."
            )
            advice = f"To keep the model's own: 'weights_skip=[\"{name}\"]'"
            if not key and Path(weights, "config.json").exists():
                advice += ". If transformers has renamed it in saving, build the model with from_pretrained instead."
            raise Refused(f"weights: {weights} does not fit the model: {name} is {shape}, but {there}\n{advice}")
        own = rows(entries[name])
        values, *again = (source[prefix + each][1]()[own] for each in names if prefix + each in source)
        if not all(torch.equal(values, each) for each in again):
            raise Refused(f"weights: the model ties {' and '.join(names)}, but in {weights} they differ.")
        local(entries[name]).copy_(values)
    inside = [key.removeprefix(prefix) for key in source if key.startswith(prefix)]
    if extra := [key for key in inside if key not in entries and key not in aliases and not skipped(key)]:
        advice = "To pass over them, name them in weights_skip."
        raise Refused(f"weights: {weights} does not fit the model, which has no {', '.join(extra[:4])}. {advice}")


def _open(path: Path) -> Source:
    if path.is_dir():
        files = [path / name for name in IN_A_FOLDER if (path / name).exists()]
        if not files:
            raise Refused(f"weights: the folder {path} has none of {', '.join(IN_A_FOLDER)}.")
        return _open(files[0])
    if path.name.endswith(".index.json"):
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {name: each for shard in shards for name, each in _open(path.with_name(shard)).items()}
    if path.suffix in (".ckpt", ".pt", ".pth", ".bin"):
        content = _unpickled(path)
        state = content.get("state_dict", content)
        return {name: (list(each.shape), each.detach) for name, each in state.items() if isinstance(each, Tensor)}
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise Refused(f"weights: {path} is not a safetensors file: {error}") from None
    return {name: (shape, partial(_mapped, path, name)) for name, shape in shapes.items()}


def _mapped(path: Path, name: str) -> Tensor:
    """Anew for each tensor, so that the pages of those before it are let go."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)  # type: ignore[no-any-return]


def _prefix(weights: str, spellings: list[list[str]], source: Source) -> str:
    """What all of the file's names have in front of the model's. A tied tensor may be there under one name."""
    first = spellings[0] if spellings else []
    prefixes = {key.removesuffix(name) for key in source for name in first if key == name or key.endswith(f".{name}")}
    fitting = [p for p in prefixes if all(any(p + name in source for name in names) for names in spellings)]
    if len(fitting) > 1 and "" not in fitting:
        raise Refused(f"weights: {weights} holds several such models, under {sorted(fitting)}. Save one of them alone.")
    return min(fitting or prefixes, default="")


class Inert:
    """Stands in for every foreign class and function in a pickle, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _unpickled(file: Path) -> dict[str, Any]:
    """A Lightning checkpoint often holds a config or a partial beside the weights."""
    try:
        foreign: Any = [(Inert, name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(file)]
        with torch.serialization.safe_globals(foreign):
            return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    except (pickle.UnpicklingError, RuntimeError, TypeError, ValueError):
        raise Refused(
            f"weights: {file} cannot be read without running code from it. If you trust it, save its tensors alone: "
            f"torch.save(torch.load({str(file)!r}, weights_only=False)['state_dict'], 'weights.pt')"
        ) from None
