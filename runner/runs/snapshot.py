"""The copy of the user's code that a run executes, whatever is edited later."""

import glob
import hashlib
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import unquote, urlparse

from runner.config.schema import Snapshot
from runner.errors import Refused
from runner.runs.folder import Run, is_snapshot, is_sweep, read_json, write_json

MANIFEST = "snapshot.json"
ENVIRONMENTS = {"pyvenv.cfg", "conda-meta"}  # a folder that holds one of these
SKIPPED = {"__pycache__", "node_modules", "site-packages", "build"}
CONFIG_FOLDERS = {"conf", "config", "configs"}
DATA_FOLDER_ENTRIES = 500  # this many entries with no Python file among them: data, not worth walking
RUNNER = Path(__file__).resolve().parents[1]


def collect(settings: Snapshot, names: Iterable[str]) -> tuple[dict[str, Path], dict[str, Path]]:
    """The roots and the files to copy, each by its name in the snapshot. `names` are the config's dotted ones."""
    names = set(names)
    roots = _roots(name.partition(".")[0] for name in names)
    named = {file for name in names for file in _module_files(name)}
    files: dict[str, Path] = {}
    sizes: dict[str, int] = {}
    total = 0
    for prefix, root in roots.items():
        # What the config names is taken whatever its folder looks like, and with the source beside it.
        inside = [file.relative_to(root) for file in named if file.is_relative_to(root) and not _is_library(file)]
        walks = [
            _walk(root, prefix, settings),
            [(os.path.normpath(Path(prefix, file)), root / file) for file in inside],
        ]
        walks += [_beside(root, prefix, folder, settings) for folder in {file.parent for file in inside} - {Path()}]
        for name, source in itertools.chain(*walks):
            if name in files:
                continue
            files[name], sizes[name] = source, source.stat().st_size
            total += sizes[name]
            if total > settings.max_mb * 1e6:
                largest = max(sizes, key=sizes.__getitem__)
                raise Refused(
                    f"the code in {root} is larger than snapshot.max_mb={settings.max_mb:g}; the largest file so "
                    f"far is {largest}. Start from your project's folder, raise the limit, or leave files out "
                    f"with 'snapshot.exclude=[{largest}]'."
                )
    return roots, files


def write(folder: Path, roots: dict[str, Path], files: dict[str, Path], secrets: set[str]) -> None:
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for name, source in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        content = source.read_bytes()
        mode = 0o600 if any(secret.encode() in content for secret in secrets) else readers(source, folder)
        with open(os.open(draft / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as copy:
            copy.write(content)
    manifest = {
        "roots": {prefix: str(root) for prefix, root in roots.items()},
        "files": {name: _digest(draft / name) for name in files},
        "git": _git(),
        "python": sys.version.split()[0],
        "packages": dict(sorted(info.stem.partition("-")[::2] for info in _installed())),
    }
    write_json(draft / MANIFEST, manifest)
    draft.rename(folder)


def readers(source: Path, copy: Path) -> int:
    """The mode that lets nobody read a `copy` who cannot read `source`, or cannot reach it through its folders."""
    source = source.resolve()
    mode = source.stat().st_mode & 0o777
    if source.stat().st_gid != os.getegid() and not mode & 0o004:
        mode &= ~0o070
    for folder in source.parents:
        if not copy.resolve().is_relative_to(folder):
            closed = ~folder.stat().st_mode
            mode &= ~(0o070 * bool(closed & 0o010) | 0o007 * bool(closed & 0o001))
    return mode


def read(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """A snapshot's roots and its files' digests. The project is the working directory, wherever it was before."""
    manifest = read_json(folder / MANIFEST)
    if manifest is None:
        raise Refused(f"the code snapshot {folder} is missing. A sweep's runs need the code/ in their parent folder.")
    return manifest["roots"] | {"": os.getcwd()}, manifest["files"]


def changed_files(folder: Path) -> list[str]:
    """The files of a snapshot whose originals are no longer the same. YAML counts through the config alone."""
    roots, files = read(folder)
    changed = []
    for name, digest in files.items():
        prefix = max((prefix for prefix in roots if Path(name).is_relative_to(prefix)), key=len)
        original = Path(roots[prefix], Path(name).relative_to(prefix))
        if not name.endswith((".yaml", ".yml")) and (not original.is_file() or _digest(original) != digest):
            changed.append(name)
    return changed


def _roots(modules: Iterable[str]) -> dict[str, Path]:
    """The working directory, the projects installed in editable mode, and named modules from elsewhere."""
    found = [Path.cwd()]
    for info in _installed():
        origin = json.loads((info / "direct_url.json").read_bytes()) if (info / "direct_url.json").exists() else {}
        if origin.get("dir_info", {}).get("editable") and not info.name.startswith("runner-"):
            found.append(Path(unquote(urlparse(origin["url"]).path)))
    for module in sorted(set(modules)):
        if (spec := importlib.util.find_spec(module)) and (
            places := spec.submodule_search_locations or [spec.origin or ""]
        ):
            found += [Path(place) for place in places if place and os.path.exists(place)]
    roots: dict[str, Path] = {"": Path.cwd()}
    for root in (path.resolve() for path in found):
        if not _is_library(root) and not any(root.is_relative_to(known) for known in roots.values()):
            roots[f".elsewhere/{len(roots)}/{root.name}"] = root
    return roots


def _is_library(path: Path) -> bool:
    ours = path.is_relative_to(RUNNER) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return ours or bool({"site-packages", "dist-packages"}.intersection(path.parts))


def _module_files(name: str) -> Iterator[Path]:
    """The files that importing a dotted name would run, found without running any."""
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first)
    for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        path = Path(os.path.abspath(place).removesuffix(".py"))
        for part in ("", *rest):
            path /= part
            yield from filter(Path.is_file, (path / "__init__.py", Path(f"{path}.py")))


def _beside(root: Path, prefix: str, folder: Path, settings: Snapshot) -> Iterator[tuple[str, Path]]:
    for file in (root / folder).glob("*.py"):
        yield from _walk(file, os.path.join(prefix, folder, file.name), settings, str(folder / file.name))


def _walk(path: Path, name: str, settings: Snapshot, inside: str = "") -> Iterator[tuple[str, Path]]:
    """The files to copy at or below `path`. `inside` is its place in its root, which patterns refer to."""
    if any(fnmatch(inside, pattern.rstrip("/")) for pattern in settings.exclude) or path == RUNNER:
        return
    if path.is_file():
        is_config = path.suffix in (".yaml", ".yml") and CONFIG_FOLDERS.intersection(Path(inside).parts)
        if path.suffix == ".py" or is_config or any(fnmatch(inside, pattern) for pattern in settings.include):
            yield name, path
    elif path.is_dir() and os.access(path, os.R_OK | os.X_OK) and (not inside or _holds_source(path, inside, settings)):
        for entry in sorted(os.listdir(path)):
            child = path / entry
            # A link to a folder is followed only to a package: others lead to data, or in circles.
            linked = child.is_symlink() and child.is_dir()
            elsewhere = linked and (not (child / "__init__.py").exists() or path.is_relative_to(child.resolve()))
            skipped = entry in SKIPPED and not (child / "__init__.py").exists()
            if entry[0] != "." and not skipped and not elsewhere:
                yield from _walk(child, os.path.join(name, entry), settings, os.path.join(inside, entry))


def _holds_source(folder: Path, inside: str, settings: Snapshot) -> bool:
    if any(os.path.lexists(folder / marker) for marker in ENVIRONMENTS):
        return False
    if Run(folder).exists or is_sweep(folder) or is_snapshot(folder):
        return False
    with os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, DATA_FOLDER_ENTRIES)]
    asked_for = any(pattern.startswith(inside + "/") for pattern in settings.include)
    return asked_for or len(names) < DATA_FOLDER_ENTRIES or any(name.endswith(".py") for name in names)


def _installed() -> list[Path]:
    # The folders' names hold name and version; importlib.metadata would parse each package's long description.
    return [Path(info) for entry in sys.path for info in glob.glob(os.path.join(glob.escape(entry), "*.dist-info"))]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _git() -> dict[str, object] | None:
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    lines = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.splitlines()
    return {"commit": lines[0].split()[-1], "dirty": any(line[0] != "#" for line in lines)} if lines else None
