"""What a checkpoint holds, and how it is read. Nothing in it depends on the strategy or on the number of ranks.

A component has PyTorch's `state_dict` and `load_state_dict`. The tensors among its values are stored as
"COMPONENT/KEY" in torch.distributed.checkpoint's format, and the other values in state.pt.
"""

import io
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful

from runner.checkpoint.folders import STATE, Checkpoint
from runner.data import trees
from runner.distributed.context import Context
from runner.errors import WARNING, Failure
from runner.runs import migrations

Components = Mapping[str, Stateful]
# What is scored and exported: the model, with the tensors of the later ones in the place of its own.
WEIGHTS = ("model", "eval_weights", "ema")

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


@dataclass
class Exclusive:
    """A value that only this rank has. All ranks must have the other values of a state_dict."""

    value: Any


class Constants:
    """Which of a component's values are still as it was built. They are settings in truth, such as a loss's weights.

    So where a key of the component is changed, as in a branch, the saved ones must not replace the new ones.
    """

    def __init__(self, values: Any) -> None:
        self.first = self._checksums(values)

    def among(self, values: Any) -> list[Any]:
        return [key for key, checksum in self._checksums(values).items() if checksum == self.first.get(key)]

    def _checksums(self, values: Any) -> dict[Any, int]:
        items = values.items() if isinstance(values, dict) else ()
        return {key: trees.checksum(value) for key, value in items if isinstance(value, Tensor | int | float | str)}


class Opaque:
    """A user's object, whose state is pickled whole: rank 0's, and that of each rank where it differs."""

    def __init__(self, name: str, target: Any, context: Context, on_all_ranks: bool) -> None:
        self.name, self.target, self.context, self.on_all_ranks = name, target, context, on_all_ranks
        self.constants = Constants(None)
        with suppress(AttributeError):  # it has no state before its first call
            self.constants = Constants(self._settings(target.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        state, context = self.target.state_dict(), self.context
        values: dict[str, Any] = {
            "state": [state],
            "class": type(self.target).__qualname__,
            "/constants": self.constants.among(self._settings(state)),
        }
        if self.on_all_ranks and context.size > 1:
            checksums = context.all_gather_object(trees.checksum(self._settings(state)))
            values["/ranks"] = context.size if len(set(checksums)) > 1 else None
            if checksums[context.rank] != checksums[0]:
                torch.save(state, file := io.BytesIO())
                values[f"rank {context.rank} of {context.size}"] = Exclusive(file.getvalue())
        return values

    def destinations(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {key: None for key in stored if key == f"rank {self.context.rank} of {self.context.size}"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["class"] != type(self.target).__qualname__:  # another callback, or another task to evaluate with
            return
        context, (saved,) = self.context, state["state"]
        if own := state.get(f"rank {context.rank} of {context.size}"):
            saved = _unpickle(io.BytesIO(own), context.device)
        if state.get("/ranks") not in (None, context.size):
            context.say(
                f"{WARNING}{self.name} had another state on each of {state['/ranks']} ranks, and goes on with rank 0's "
                f"alone. To keep them all, use {state['/ranks']} ranks again."
            )
        if state.get("/changed") and state["/constants"]:
            saved |= {key: value for key, value in self.target.state_dict().items() if key in state["/constants"]}
        if isinstance(self.target, nn.Module):
            _fit_buffers(self.target, saved)
        self.target.load_state_dict(saved)

    def _settings(self, state: Any) -> Any:
        parameters = dict(self.target.named_parameters()) if isinstance(self.target, nn.Module) else {}
        return {key: value for key, value in state.items() if key not in parameters} if parameters else state


@dataclass
class ModelState:
    model: nn.Module
    rank: int = 0
    constants: Constants = field(default_factory=lambda: Constants(None))

    def entries(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The state dict with each tied tensor once, and for each name left out, the name that stands for it."""
        entries, aliases, names = {}, {}, dict[int, str]()
        for name, value in self.model.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor) and names.setdefault(id(value), name) != name:
                aliases[name] = names[id(value)]
            else:
                entries[name] = value
        return entries, aliases

    def state_dict(self) -> dict[str, Any]:
        entries, aliases = self.entries()
        parameters = {name: value for name, value in entries.items() if isinstance(value, nn.Parameter)}
        buffers = {
            name: Exclusive(value) for name, value in entries.items() if name not in parameters and not self.rank
        }
        constants = self.constants.among({name: each.value for name, each in buffers.items()})
        return parameters | buffers | {"/aliases": aliases, "/constants": constants}

    def destinations(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Parameters are read in place, so that each rank reads just its own part."""
        own, _ = self.entries()
        for name in stored | own:
            there, here = (
                getattr(each.get(name), "shape", "there" if name in each else "missing") for each in (stored, own)
            )
            if there != here and (
                name not in stored or isinstance(own.get(name), nn.Parameter) or not self._takes(name)
            ):
                raise Failure(
                    f"the checkpoint does not fit the model: {name} is {there} in it, and {here} in the model."
                )
        return stored | {name: value.detach() for name, value in own.items() if isinstance(value, nn.Parameter)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        aliases, constants = state.pop("/aliases"), state.pop("/constants", [])
        if state.pop("/changed", False):
            state |= {name: value for name, value in self.model.state_dict().items() if name in constants}
        state |= {alias: state[name] for alias, name in aliases.items()}
        _fit_buffers(self.model, state)
        self.model.load_state_dict(state)

    def _takes(self, name: str) -> bool:
        """Whether `name` is a buffer, even one that is None as yet."""
        try:
            self.model.get_buffer(name)
        except AttributeError:
            return False
        return True


class Reader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device | None = None) -> None:
        self.checkpoint, self.device = checkpoint, device or torch.device("cpu")

    @cached_property
    def values(self) -> dict[str, dict[str, Any]]:
        """state.pt. A component that is taken out of it is not loaded."""
        saved = _unpickle(self.checkpoint.path / STATE, self.device)
        return migrations.state(saved, self.checkpoint.manifest["format"])

    @cached_property
    def stored(self) -> dict[str, tuple[Path, Tensor | None]]:
        """For each key, the folder that has it, and its shape and type as a tensor on the meta device."""
        return {
            key: (
                folder,
                torch.empty(about.size, dtype=about.properties.dtype, device="meta")
                if isinstance(about, dcp.TensorStorageMetadata)
                else None,
            )
            for folder in filter(None, (self.checkpoint.frozen, self.checkpoint.path))
            for key, about in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
        }

    def keys_of(self, name: str) -> dict[str, str]:
        return {key.removeprefix(f"{name}/"): key for key in self.stored if key.startswith(f"{name}/")}

    def weights(self) -> dict[str, str]:
        """For each name in the model's state dict, the key of the value to score and export."""
        keys = {name: key for component in WEIGHTS for name, key in self.keys_of(component).items()}
        return keys | {alias: keys[name] for alias, name in self.values["model"]["/aliases"].items()}

    @torch.no_grad()
    def load(self, components: Components) -> None:
        """Those that the checkpoint lacks stay as they are."""
        for name, component in components.items():
            if name in self.values:
                self._load(component, self.keys_of(name), self.values[name])

    @torch.no_grad()
    def load_weights(self, model: nn.Module) -> None:
        aliases = self.values["model"]["/aliases"]
        keys = {name: key for name, key in self.weights().items() if name not in aliases}
        self._load(ModelState(model), keys, self.values["model"])

    def read(self, destinations: dict[str, Any]) -> dict[str, Any]:
        """Fills in each key's tensor. In the place of one on the meta device comes a new one on the host."""
        entries = {
            key: torch.empty_like(each, device="cpu") if isinstance(each, Tensor) and each.is_meta else each
            for key, each in destinations.items()
        }
        for folder in {self.stored[key][0] for key in entries}:
            part = {key: each for key, each in entries.items() if self.stored[key][0] == folder}
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            dcp.load(part, storage_reader=dcp.FileSystemReader(folder), planner=planner, no_dist=True)
            entries |= part
        return entries

    def _load(self, component: Stateful, keys: dict[str, str], values: dict[str, Any]) -> None:
        """A component with shards says in `destinations` which of the stored tensors it wants, and where."""
        wanted = getattr(component, "destinations", dict)({name: self.stored[key][1] for name, key in keys.items()})
        read = self.read({keys[name]: destination for name, destination in wanted.items()})
        component.load_state_dict(values | {name: read[keys[name]] for name in wanted})


def _unpickle(file: Path | io.BytesIO, device: torch.device) -> Any:
    def place(storage: Any, tag: str) -> Any:
        return storage if tag == "cpu" else storage.to(device=device)

    return torch.load(file, map_location=place, weights_only=False)


def _fit_buffers(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Some buffers take their shape in the first pass."""
    device = next((each.device for each in (*module.parameters(), *module.buffers())), None)
    for name, value in state.items():
        try:
            own = module.get_buffer(name)
        except AttributeError:
            continue
        if isinstance(value, Tensor) and (own is None or own.shape != value.shape):
            parent, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(parent), leaf, value.to(device if own is None else own.device, copy=True))
