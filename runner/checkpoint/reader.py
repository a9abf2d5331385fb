"""Reading a checkpoint into components, under any strategy and on any number of ranks."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful

from runner.checkpoint.folders import STATE, Checkpoint
from runner.checkpoint.state import Components, ModelState, unpickle
from runner.runs import migrations

# What is scored and exported: the model, with the tensors of the later ones in the place of its own.
WEIGHTS = ("model", "eval_weights", "ema")

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Reader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device | None = None) -> None:
        self.checkpoint, self.device = checkpoint, device or torch.device("cpu")

    @cached_property
    def values(self) -> dict[str, dict[str, Any]]:
        """state.pt. A component that is taken out of it is not loaded."""
        saved = unpickle(self.checkpoint.path / STATE, self.device)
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
