"""A run's folder. It is all that passes between the launcher and the ranks."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from runner.config import identity, masking, schema
from runner.config.frozen import Frozen
from runner.errors import Refused, retrying
from runner.runs import migrations
from runner.runs.migrations import FORMAT

Status = Literal["queued", "running", "completed", "failed", "interrupted", "cancelled", "paused", "pruned"]
FINAL = ("completed", "failed", "interrupted", "cancelled", "paused", "pruned")
Result = dict[str, Any]


@dataclass(frozen=True)
class Ending:
    """How one set of ranks ended."""

    status: Status
    error: str | None = None
    signal: int | None = None
    step: int = 0
    retry: dict[str, Any] | None = None  # config keys to change, with which fresh ranks can go on
    orderly: bool = False  # whether all ranks agreed on it, and leave by themselves


class Dumper(yaml.CSafeDumper):
    """OmegaConf's own takes longer than a sweep has for each of its runs."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


Dumper.add_multi_representer(Path, lambda dumper, path: dumper.represent_str(str(path)))
# As in OmegaConf, 1e-3 is a number, and the text "1e-3" needs quotes.
Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+0123456789"))


def read_json(path: Path) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        return json.loads(retrying(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        return None


def has_keys(path: Path, *keys: str) -> bool:
    """Whether `path` is a JSON file of ours, and not another program's of that name."""
    try:
        return isinstance(content := read_json(path), dict) and all(key in content for key in keys)
    except (ValueError, IsADirectoryError, PermissionError):
        return False


def write_text(path: Path, text: str, *, first_only: bool = False, durable: bool = False, mode: int = 0o666) -> bool:
    """Readers see the old content or the new, never a part, and no more readers than before.

    With `first_only` an existing file stays. Returns whether it was written.
    """
    return retrying(lambda: _write_text(path, text, first_only, durable, mode))


def _write_text(path: Path, text: str, first_only: bool, durable: bool, mode: int) -> bool:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with suppress(FileNotFoundError):
        mode &= path.stat().st_mode
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "w", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        (os.link if first_only else os.replace)(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def write_json(path: Path, content: Any, **options: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n", **options)


def shown(path: Path) -> str:
    """`path` as a user would type it."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def exists(self) -> bool:
        return has_keys(self.path / "run.json", "format", "cwd", "code")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def saved_step(self) -> int | None:
        """The step of the newest checkpoint, by its name alone."""
        steps = [path.name.split("-")[1] for path in self.checkpoints.glob("step-" + "[0-9]" * 8 + "*")]
        return max((int(step) for step in steps if step.isdigit()), default=None)

    @property
    def attempt(self) -> "Attempt":
        return Attempt(self.path / ".attempt")

    def log(self, name: int | str) -> Path:
        """A rank's log, by its global rank, or another program's, by its name."""
        return self.path / "logs" / (f"rank-{name}.log" if isinstance(name, int) else f"{name}.log")

    def about(self) -> dict[str, Any]:
        """run.json: the format version, the working directory, the overrides and where the code is."""
        about: dict[str, Any] | None = read_json(self.path / "run.json")
        if about is None:
            raise Refused(f"{self.path} is not a run's folder, or is not on a file system that this node shares.")
        if about["format"] > FORMAT:
            raise Refused(f"{self.path} has format {about['format']}; this runner reads up to {FORMAT}. Upgrade it.")
        return about

    def code(self) -> Path:
        return (self.path / self.about()["code"][-1]).resolve()

    def config(self) -> Frozen:
        """With every key that there is today."""
        return schema.with_defaults(migrations.config(self._config_as_written(), self.about()["format"]))

    def write(self, frozen: Frozen, about: dict[str, Any], hydra: dict[str, Any] | None, mode: int) -> None:
        """`mode` is that of the files which hold the config's values."""
        (self.path / "logs").mkdir(parents=True, exist_ok=True)
        text = yaml.dump(frozen, Dumper=Dumper, allow_unicode=True, sort_keys=False)
        write_text(self.path / "config.yaml", text, durable=True, mode=mode)
        if hydra:
            write_json(self.path / "hydra.json", hydra, mode=mode)
        digests = identity.digests(yaml.load(text, yaml.CSafeLoader))
        write_json(self.path / "run.json", about | {"format": FORMAT, "digests": digests}, durable=True, mode=mode)

    def edited(self) -> list[str]:
        """The keys of config.yaml that were changed by hand."""
        before = self.about().get("digests")
        now = identity.digests(self._config_as_written()) if before else {}
        return [key for key in now | before if now.get(key) != before.get(key)] if before else []

    def check_inputs(self, *, variables: bool, weights: bool) -> None:
        """Refuse if something that decides the result is no longer what the run began with."""
        about, frozen = self.about(), self.config()
        edits = [key for key in self.edited() if not identity.under(key, (*identity.FREE, "eval.every_steps"))]
        changes = [f"{key} was edited in its config.yaml" for key in edits]
        if variables and (before := about.get("variables")):
            now = identity.variables(frozen, about["id"])
            changes += [f"the variable {name} had another value" for name in before if now.get(name) != before[name]]
        if weights and about.get("weights") and about["weights"] != identity.weights_checksum(frozen["weights"]):
            changes.append(f"{frozen['weights']} had another content")
        if changes:
            raise Refused(
                f"{shown(self.path)} began as another experiment: {'; '.join(changes)}. Undo that, or choose another "
                f"out. To go on with changed settings: python -m runner branch {shown(self.path)} from=last KEY=VALUE"
            )

    def without_secrets(self, text: str) -> str:
        return masking.without_secrets(text, self.config())

    def _config_as_written(self) -> Frozen:
        try:
            return dict(yaml.load(retrying((self.path / "config.yaml").read_bytes), yaml.CSafeLoader))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise Refused(f"{shown(self.path / 'config.yaml')} cannot be read: {error}") from None

    def result(self) -> Result:
        return read_json(self.path / "result.json") or {"status": "queued", "step": 0, "metrics": {}, "error": None}

    def update(self, **fields: Any) -> None:
        """Change result.json. Rank 0 does so while ranks run, their supervisor before and after."""
        write_json(self.path / "result.json", self.result() | fields, durable=fields.get("status") in FINAL)

    def job(self) -> dict[str, Any] | None:
        """job.json, if a SLURM job has this run."""
        job = read_json(self.path / "job.json")
        # A copy of the folder has no job, and cancelling it must not end the original's.
        return job if job and os.path.realpath(job["folder"]) == os.path.realpath(self.path) else None


@dataclass(frozen=True)
class Attempt:
    """Notes between one set of ranks and their supervisor. They go when those ranks have ended."""

    path: Path

    def begin(self) -> None:
        self.clear()
        (self.path / "ranks").mkdir(parents=True)
        # Room for the words "the disk is full".
        (self.path / "reserve").write_bytes(os.urandom(64 * 1024))

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def read(self, note: str) -> Any:
        with suppress(FileNotFoundError):
            # Opening the folder makes NFS forget that the note was missing a moment ago.
            if note in os.listdir(self.path):
                return read_json(self.path / note)
        return None

    def write(self, note: str, content: Any, *, first_only: bool = False) -> None:
        with suppress(FileNotFoundError):  # the attempt is over
            write_json(self.path / note, content, first_only=first_only)

    def ask_to_stop(self, signal: int, status: Status = "interrupted") -> None:
        self.write("stop", {"status": status, "signal": int(signal)}, first_only=True)

    def end(self, ending: Ending) -> None:
        """Only the first word counts: later errors are its consequences."""
        (self.path / "reserve").unlink(missing_ok=True)
        self.write("ending", dataclasses.asdict(ending), first_only=True)

    def ending(self, note: Literal["ending", "stop"] = "ending") -> Ending | None:
        """How the attempt ended, or how someone has asked it to."""
        fields = self.read(note)
        known = {field.name for field in dataclasses.fields(Ending)}
        return Ending(**{name: fields[name] for name in fields.keys() & known}) if fields else None


def is_snapshot(folder: Path) -> bool:
    return has_keys(folder / "snapshot.json", "roots", "files")


def is_sweep(folder: Path) -> bool:
    return has_keys(folder / "sweep.json") and is_snapshot(folder / "code")


def find_runs(path: Path) -> list[Run]:
    """The run at `path`, or all runs below it, in the order of their numbers."""
    runs = []
    for parent, folders, files in os.walk(path):
        run = Run(Path(os.path.abspath(parent)))
        if "run.json" in files and run.exists:
            runs.append(run)
            folders.clear()
        elif "pyvenv.cfg" in files or ("snapshot.json" in files and is_snapshot(run.path)):
            folders.clear()
        folders[:] = sorted((name for name in folders if name[0] != "."), key=lambda name: (len(name), name))
    return runs
