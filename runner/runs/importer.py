"""Make a rank import the user's modules from the run's snapshot.

A module's text comes from the snapshot, but its `__file__` still names its place in the project, so that
data files and compiled extensions beside it are found.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from runner.runs.folder import Run
from runner.runs.snapshot import read


def enter(run: Run) -> None:
    """Go to the run's working directory, and import from its snapshot."""
    os.chdir(run.about()["cwd"])
    sys.path.insert(0, os.getcwd())
    import_from(run.code())


def import_from(snapshot: Path) -> None:
    others = [finder for finder in sys.meta_path if not isinstance(finder, SnapshotFinder)]
    sys.meta_path[:] = [SnapshotFinder(snapshot), *others]


class SnapshotLoader(SourceFileLoader):
    """Reads one file, whatever name the module is known by."""

    def set_data(self, path: str, data: object, *, _mode: int = 0) -> None:
        """Writes no bytecode: ranks leave the snapshot as it is."""


class SnapshotFinder:
    def __init__(self, snapshot: Path) -> None:
        roots, files = read(snapshot)
        self.copies = {root: str(snapshot / prefix) for prefix, root in roots.items()}
        # Modules beside or above a file of snapshot.include look for it in the snapshot.
        extras = [snapshot / name for name in files if not name.endswith((".py", ".yaml", ".yml"))]
        self.self_contained = {str(folder) for file in extras for folder in file.parents}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        copies = {self._copy_of(place): place for place in (sys.path if path is None else path)}
        copies.pop(None, None)
        if path is not None and not copies:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        live = next(filter(None, others), None)
        if live and live.origin:
            copy = self._copy_of(live.origin) if live.has_location else None
            if copy is None:
                return live
            if os.path.isfile(copy):
                return self._spec(name, copy, live.origin)
        for folder, original in copies.items():  # deleted or moved since the snapshot was taken
            spec = PathFinder.find_spec(name, [str(folder)])
            if spec and spec.origin:
                origin = os.path.join(os.path.abspath(original), os.path.relpath(spec.origin, folder))
                return self._spec(name, spec.origin, origin)
            if spec and not live:
                live = ModuleSpec(name, None, is_package=True)
                live.submodule_search_locations = [os.path.join(os.path.abspath(original), name.rpartition(".")[2])]
        return live

    def _copy_of(self, place: str) -> str | None:
        place = os.path.abspath(place)
        for root in sorted(self.copies, key=len, reverse=True):
            for candidate in (place, os.path.realpath(place)):
                if candidate == root or candidate.startswith(root.rstrip("/") + "/"):
                    return os.path.normpath(os.path.join(self.copies[root], os.path.relpath(candidate, root)))
        return None

    def _spec(self, name: str, copy: str, original: str) -> ModuleSpec:
        origin = copy if os.path.dirname(copy) in self.self_contained else original
        spec = ModuleSpec(name, SnapshotLoader(name, copy), origin=origin)
        spec.has_location = True
        if os.path.basename(copy) == "__init__.py":
            spec.submodule_search_locations = [os.path.dirname(original)]
        return spec
