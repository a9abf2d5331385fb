"""A run's checkpoints as folders: which there are, whether they are whole, and which may go. Imports no torch."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.identity import checksum
from runner.errors import Refused
from runner.runs.folder import Run, read_json, shown, write_json
from runner.runs.migrations import FORMAT

MANIFEST = "manifest.json"
STATE = "state.pt"
NAME = re.compile(r"step-(\d{8,})(?:-(\d+))?")  # a step saved again, after its evaluation, gets a suffix
UNFINISHED = re.compile(r"\.(draft-\d+-\d+|pruned-step-[\d-]+)")


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    repeat: int
    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Empty if it cannot be read."""
        try:
            return {"format": 1} | dict(read_json(self.path / MANIFEST))
        except (TypeError, ValueError):
            return {}

    @property
    def frozen(self) -> Path | None:
        """The folder beside this one that has the weights which never change."""
        return self.path.with_name(self.manifest["frozen"]) if self.manifest.get("frozen") else None

    def damage(self, part: int = 0, parts: int = 1) -> str | None:
        """What is wrong with the files, if anything. Ranks can each check one of `parts`."""
        if "files" not in self.manifest:
            return f"{MANIFEST} is missing or unreadable"
        for name, expected in sorted(self.manifest["files"].items())[part::parts]:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != expected:
                return f"{name} has not the size and checksum that it was written with"
        damage = self.frozen and Checkpoint(0, 0, self.frozen).damage(part, parts)
        return f"in {self.manifest['frozen']}, {damage}" if damage else None

    def set_aside(self) -> None:
        self.path.rename(self.path.with_name(f"damaged-{self.path.name}-{os.urandom(2).hex()}"))


def listed(folder: Path) -> list[Checkpoint]:
    """The complete checkpoints, oldest first. A copy that a user has given another name is none."""
    matches = (NAME.fullmatch(name) for name in (os.listdir(folder) if folder.is_dir() else []))
    found = [Checkpoint(int(match[1]), int(match[2] or 0), folder / match[0]) for match in matches if match]
    return sorted(
        each
        for each in found
        if each.manifest.get("step", each.step) == each.step
        and each.manifest.get("name", each.path.name) == each.path.name
    )


def at(path: Path) -> Checkpoint:
    for checkpoint in listed(path.parent):
        if checkpoint.path == path:
            return checkpoint
    raise Refused(f"{path} is gone: its run has written newer checkpoints since.")


def choose(run: Run, which: str | None) -> Checkpoint:
    """The checkpoint that `from=` names; by default that of a completed run's model.safetensors, or else the last."""
    by_step = {each.step: each for each in listed(run.checkpoints)}
    if not by_step:
        raise Refused(f"{shown(run.path)} has no checkpoint yet.")
    last, result = max(by_step), run.result()
    named = {"last": last, "best": by_step[last].manifest.get("best_step")}
    default = result["status"] == "completed" and result.get("weights_step")
    step = (default or last) if which is None else int(which) if which.isdigit() else named.get(which)
    if step not in by_step:
        raise Refused(f"from={which}: there is no such checkpoint. Use last, best or one of the steps {list(by_step)}.")
    if damage := by_step[step].damage():
        raise Refused(f"the checkpoint of step {step} is damaged: {damage}. Others: from= one of {list(by_step)}.")
    return by_step[step]


def copy_to(checkpoint: Checkpoint, folder: Path) -> None:
    """For another run to go on from. That one never prunes it, and has its own best."""
    for source in filter(None, (checkpoint.frozen, checkpoint.path)):
        manifest = read_json(source / MANIFEST)
        draft = folder / f".draft-{checkpoint.step}-0"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(source.stat().st_mode, parents=True)
        for name in manifest["files"]:
            shutil.copy(source / name, draft)
        write_json(draft / MANIFEST, manifest | {"keep": None, "best_step": None}, durable=True)
        shutil.rmtree(folder / source.name, ignore_errors=True)  # of an earlier try at this
        draft.rename(folder / source.name)


class Shelf:
    """Makes checkpoints visible, and prunes those that the run no longer owes. Only rank 0 has one."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        folder.mkdir(exist_ok=True)
        for name in filter(UNFINISHED.fullmatch, os.listdir(folder)):
            shutil.rmtree(folder / name, ignore_errors=True)
        found = listed(folder)
        self.repeats = {each.step: each.repeat for each in found}
        # What a larger `keep` has kept stays, and so does what was never to go.
        self.prunable = [each for each in found if 0 < (each.manifest.get("keep") or 0) <= keep]

    def commit(self, draft: Path, step: int, manifest: dict[str, Any], for_good: bool) -> None:
        """One rename makes it visible, and only then do older ones go."""
        repeat = self.repeats.get(step, -1) + 1
        while os.path.lexists(path := self.folder / (f"step-{step:08d}" + f"-{repeat}" * bool(repeat))):
            repeat += 1
        seal(draft, path, manifest | {"step": step, "keep": None if for_good else self.keep})
        self.repeats[step] = repeat
        earlier = [each for each in self.prunable if each.step != step]
        replaced = [each for each in self.prunable if each.step == step]
        old = [each for each in earlier[: max(0, len(earlier) + 1 - self.keep)] if each.step != manifest["best_step"]]
        for each in (*replaced, *old):
            with suppress(OSError):  # it is in the way of nothing
                self._prune(each)
            earlier = [other for other in earlier if other is not each]
        self.prunable = earlier + [Checkpoint(step, repeat, path)] * (not for_good)

    def _prune(self, checkpoint: Checkpoint) -> None:
        """Unless a user has added a file to it, or made a link to it."""
        with os.scandir(self.folder) as entries:
            linked = {os.path.realpath(entry) for entry in entries if entry.is_symlink()}
        ours = {MANIFEST, *checkpoint.manifest.get("files", ())}
        if os.path.realpath(checkpoint.path) not in linked and set(os.listdir(checkpoint.path)) <= ours:
            shutil.rmtree(checkpoint.path.rename(self.folder / f".pruned-{checkpoint.path.name}"))


def seal(draft: Path, path: Path, manifest: dict[str, Any]) -> None:
    write_json(draft / MANIFEST, {"format": FORMAT, "name": path.name, **manifest}, durable=True)
    sync(draft)
    draft.rename(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
