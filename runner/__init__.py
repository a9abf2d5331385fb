"""Run PyTorch experiments on any topology, locally or on SLURM, with the same result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import RunFailed, run
    from runner.distributed.context import gather, main_first
    from runner.distributed.resolvers import world
    from runner.training.progress import progress

__all__ = ["RunFailed", "gather", "main_first", "progress", "run", "world"]

# Imported on first use, so that the launcher's side never imports torch.
_HOMES = {
    "run": "api",
    "RunFailed": "api",
    "world": "distributed.resolvers",
    "main_first": "distributed.context",
    "gather": "distributed.context",
    "progress": "training.progress",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(f"runner.{_HOMES[name]}"), name)
