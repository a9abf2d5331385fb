"""What a checkpoint holds. Nothing of ours in it depends on the strategy or on the number of ranks.

A component has PyTorch's `state_dict` and `load_state_dict`. The tensors among its values are stored as
"COMPONENT/KEY" in torch.distributed.checkpoint's format, and the other values in state.pt.
"""

import io
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from runner.data import trees
from runner.distributed.context import Context
from runner.errors import WARNING, Failure

Components = Mapping[str, Stateful]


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
            saved = unpickle(io.BytesIO(own), context.device)
        if state.get("/ranks") not in (None, context.size):
            problem = f"{self.name} had another state on each of {state['/ranks']} ranks"
            if any(isinstance(each, DTensor) for each in trees.tensors(saved)):
                raise Failure(f"{problem}, in shards. Resume it on as many.")
            context.say(f"{WARNING}{problem}, and goes on with rank 0's alone. To keep them all, use as many ranks.")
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


def unpickle(file: Path | io.BytesIO, device: torch.device) -> Any:
    """What lay on any GPU comes to `device`, and what lay on the CPU stays there."""

    class Places(dict[Any, str]):  # a function would be simpler, but cannot load a DTensor
        def get(self, saved: Any, default: Any = None) -> str:
            return "cpu" if str(saved) == "cpu" else str(device)

    return torch.load(file, map_location=Places(), weights_only=False)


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
