"""Give plans their folders, without ever overwriting work."""

import functools
import operator
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from runner.config import checks, identity, masking
from runner.config.plan import Plan
from runner.errors import Refused
from runner.runs import lock, snapshot, state
from runner.runs.folder import Result, Run, is_snapshot, is_sweep, shown, write_json

RESULTS = ("metrics.jsonl", "tensorboard", "checkpoints", "model.safetensors")
OUR_NAMES = (*RESULTS, "config.yaml", "run.json", "result.json", "hydra.json", "job.json", "code", "sweep.json")
QUESTION = {"command": "train", "checkpoint": None, "branched": None, "to": None}  # in run.json, with the defaults


class Claims:
    """The folders of one command: a single run's, or a sweep's under `root`."""

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self.root, self.say = root, say
        self.snapshot: Path | None = None
        self.changed_files = cache(snapshot.changed_files)
        self.weights_checksum = cache(identity.weights_checksum)
        self.config_mode = cache(_config_mode)
        self.prepare: Callable[[Plan], None] = lambda plan: None  # for a new folder, before it counts as a run

    def claim(self, plans: Sequence[Plan]) -> list[Plan]:
        """Write the folders, or refuse before anything is written. Returns the plans that have work left."""
        if self.root.exists():
            self._take_root(plans)
        results = state.states([Run(plan.folder) for plan in plans])
        todo = [(plan, old) for plan, old in zip(plans, results, strict=True) if self._has_work(plan, old)]
        if copying := [plan for plan, old in todo if plan.code == "current" or _starts_anew(plan, old)]:
            self._take_snapshot(copying)
        for plan, old in todo:
            self._write(plan, old)
        return [plan for plan, _ in todo]

    def _take_root(self, plans: Sequence[Plan]) -> None:
        if not self.root.is_dir():
            raise Refused(f"out: {shown(self.root)} is a file.")
        if plans[0].folder != self.root and Run(self.root).exists:
            raise Refused(f"out: {shown(self.root)} holds a single run. Give the sweep a folder of its own.")
        if plans[0].folder != self.root and (self.root / "sweep.json").exists() and not is_sweep(self.root):
            raise Refused(f"out: {shown(self.root)} is not a sweep's folder, and has its own sweep.json.")
        lock.acquire(self.root)

    def _has_work(self, plan: Plan, old: Result) -> bool:
        run = Run(plan.folder)
        if not run.exists:
            if taken := [
                name for name in OUR_NAMES if os.path.lexists(run.path / name) and not is_snapshot(run.path / name)
            ]:
                raise Refused(f"out: {shown(run.path)} is not a run's folder, and has its own {taken[0]}.")
        elif old["alive"]:
            raise lock.still_running(run.path)
        if _starts_anew(plan, old):
            if not self.snapshot:  # with one, a module need not be in the working directory any more
                checks.check_files(plan.config, plan.frozen)
            weights = Path(plan.config.weights or os.devnull).resolve()
            if any(weights.is_relative_to(run.path.resolve() / name) for name in OUR_NAMES):
                raise Refused(f"the run in {shown(run.path)} would write over its own weights=. Choose another out.")
            return True
        frozen, about = run.config(), run.about()
        run.check_inputs(
            # Otherwise the node may have other values, and the ranks compare those.
            variables=not (plan.config.cluster.setup or plan.config.cluster.python),
            weights=plan.code == "same" or run.saved_step is None,
        )
        differences = identity.experiment_differences(frozen, plan.frozen, old.get("steered", False))
        for name, default in QUESTION.items() if plan.code == "same" else ():
            if (before := about.get(name, default)) != (now := plan.about.get(name, default)):
                differences.append(f"{name}: {before} -> {now}")
        if differences:
            lines = "".join(f"\n  {line}" for line in differences)
            raise Refused(f"{shown(run.path)} holds another experiment:{lines}\nFor a new one, choose another out.")
        same_length = not {*identity.differences(frozen, plan.frozen), *run.edited()} & {*identity.LENGTH_KEYS}
        if not same_length and (plan.config.train.steps or old["step"]) < old["step"]:
            raise Refused(f"train.steps={plan.config.train.steps}, but {shown(run.path)} is at step {old['step']}.")
        done = old["status"] == "completed" and same_length and frozen["tracker"] == plan.frozen["tracker"]
        if not done and (run.path / "model.safetensors").exists() and run.saved_step is None:
            start = f"weights={shown(run.path / 'model.safetensors')}"
            raise Refused(f"{shown(run.path)} has no checkpoint left to go on from. Start a new run with {start}")
        by_epochs = not (plan.config.train.steps or frozen["train"]["steps"])
        if old["status"] == "completed" and by_epochs and plan.config.train.epochs < int(frozen["train"]["epochs"]):
            raise Refused(f"{shown(run.path)} has completed train.epochs={frozen['train']['epochs']} already.")
        self._compare_code(plan, run, done)
        return not done

    def _compare_code(self, plan: Plan, run: Run, done: bool) -> None:
        if not (changed := self.changed_files(run.code())):
            return
        what = f"{', '.join(changed[:5])} changed since {shown(run.path)} was started"
        resume = f"python -m runner resume {shown(self.root)}"
        if done and plan.code != "snapshot":
            raise Refused(f"{what} and completed. To run today's code, choose another out.")
        if plan.code == "same":
            raise Refused(f"{what}. Choose another out, or go on with the old code: {resume} (or add code=current).")
        if plan.code == "snapshot":
            self.say(f"{what}. The run keeps its snapshot; for today's code, add code=current.")

    def _take_snapshot(self, plans: list[Plan]) -> None:
        if self.snapshot:
            lock.acquire(self.root)
            return
        names = [name for plan in plans for name in (*checks.targets(plan.frozen).values(), *plan.config.imports)]
        roots, files = snapshot.collect(plans[0].config.snapshot, names)
        lock.acquire(self.root)
        if plans[0].folder == self.root and plans[0].code == "same" and is_snapshot(self.root / "code"):
            shutil.rmtree(self.root / "code")  # of a run that never trained
        self.snapshot, number = self.root / "code", 1
        while self.snapshot.exists():
            same_files = is_snapshot(self.snapshot) and snapshot.read(self.snapshot)[1].keys() == files.keys()
            if same_files and not self.changed_files(self.snapshot):
                break
            number += 1
            self.snapshot = self.root / f"code-{number}"
        else:
            secrets = {secret for plan in plans for secret in masking.secrets(plan.frozen)}
            snapshot.write(self.snapshot, roots, files, secrets)
        if plans[0].folder != self.root:
            write_json(self.root / "sweep.json", {}, first_only=True)

    def _write(self, plan: Plan, old: Result) -> None:
        run, config = Run(plan.folder), plan.config
        code = [os.path.relpath(self.snapshot, run.path)] if self.snapshot else []
        if anew := _starts_anew(plan, old):
            (run.path / "result.json").unlink(missing_ok=True)
            about: dict[str, Any] = {"overrides": plan.overrides, "code": code} | plan.about
            about["weights"] = config.weights and self.weights_checksum(config.weights)
            self.prepare(plan)
        else:
            about = run.about()
            about["resumed"] = [*about.get("resumed", []), {"step": old["step"], "overrides": plan.overrides}]
            about["code"] = [*about["code"], *code] if plan.code == "current" else about["code"]
        inside = str(run.path.relative_to(Path.cwd())) if run.path.is_relative_to(Path.cwd()) else None
        about = {"id": uuid.uuid4().hex} | about | {"cwd": os.getcwd(), "inside": inside}
        typed = [dict([text.partition("=")[::2]]) for text in plan.overrides]
        private = any(masking.secrets([plan.frozen, typed, plan.hydra]))
        mode = 0o600 if private else self.config_mode(self.snapshot) if self.snapshot else 0o666
        run.write(plan.frozen, about, plan.hydra if anew else None, mode)
        (run.path / "job.json").unlink(missing_ok=True)
        run.attempt.clear()
        adapted = {key: value for key, value in run.result().get("adapted", {}).items() if _still_holds(key, plan)}
        run.update(
            status="queued",
            error=None,
            signal=None,
            steps_per_s=None,
            pause=plan.pause,
            adapted=adapted,
            tags=config.tags,
            objective=config.objective,
            objective_mode=config.objective_mode,
        )


def _starts_anew(plan: Plan, old: Result) -> bool:
    """Whether the folder holds nothing to keep: no run, or one that ended before its first step."""
    run = Run(plan.folder)
    if not run.exists:
        return True
    if old["step"] or old["status"] == "completed" or (run.path / "model.safetensors").exists():
        return False
    logged = any(file.stat().st_size for file in run.path.glob("metrics.jsonl"))
    return plan.code == "same" and not logged and run.saved_step is None


def _config_mode(code: Path) -> int:
    """config.yaml is a copy of the YAML files that it was composed from, and no more readable than any of them."""
    modes = [(code / name).stat().st_mode for name in snapshot.read(code)[1] if name.endswith(".yaml")]
    return functools.reduce(operator.and_, modes, 0o666) | 0o600


def _still_holds(key: str, plan: Plan) -> bool:
    """Whether a setting that the run found for itself outlasts what the user has now typed."""
    if key == "train.micro_batch_size":
        return plan.config.train.micro_batch_size == "auto"
    section, _, leaf = key.partition(".")
    return key not in plan.typed and leaf in plan.frozen[section]
