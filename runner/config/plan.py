"""A plan is one run, checked and ready to be given a folder."""

import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from runner.config import checks, frozen, hydra_keys
from runner.config.compose import TARGET_GROUPS, Composer, parse
from runner.config.schema import Config
from runner.errors import Refused


@dataclass
class Plan:
    folder: Path
    frozen: frozen.Frozen
    config: Config
    overrides: list[str]  # as typed
    about: dict[str, Any] = field(default_factory=dict)  # goes into run.json
    hydra: dict[str, Any] | None = None  # what HydraConfig gives in the ranks
    pause: dict[str, int] | None = None  # to stop at 1/"divisor" of its length
    # For a folder that holds the run already: need today's code to be the same, or use this one of the two.
    code: Literal["same", "snapshot", "current"] = "same"

    @property
    def typed(self) -> set[str]:
        """The keys given on the command line."""
        return {text.lstrip("+~").partition("=")[0] for text in self.overrides}


def fresh_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


def output_folder(composed: DictConfig, *, sweep: bool) -> Path:
    """The folder of a single run, or the parent of a sweep's runs."""
    HydraConfig.instance().set_config(composed)
    frozen.import_modules(list(composed.imports))
    try:
        given = composed.out
        if isinstance(given, float | bool):
            raise Refused(f"out reads as {given}, which may not be how it is spelled. Put it in quotes.")
        if given is None:
            own, other = composed.hydra.run, composed.hydra.sweep
            given = (other.dir or own.dir) if sweep else (own.dir or other.dir)
    except OmegaConfBaseException as error:
        raise Refused(f"out: {str(error).splitlines()[0]}") from None
    folder = Path(os.path.abspath(os.path.expanduser(str(given) or f"outputs/{fresh_name()}")))
    if Path.cwd().is_relative_to(folder):
        raise Refused(f"out={given} holds the working directory. A run needs a folder of its own, such as out=runs/a.")
    return folder


def scratch_folder(composed: DictConfig, command: str) -> Path:
    """Beside the run's folder, which the run with the same overrides is going to want."""
    folder = output_folder(composed, sweep=False)
    return folder.with_name(f"{folder.name}-{command}-{secrets.token_hex(2)}")


def make_plan(composed: DictConfig, folder: Path, overrides: Sequence[str]) -> Plan:
    for name in ("cluster", *TARGET_GROUPS):
        if composed.get(name) is not None and not OmegaConf.is_dict(composed[name]):
            raise Refused(
                f"{name} is a group of configs, but was given the value {composed[name]!r}. In a YAML file, "
                f'choose an option in the defaults list: "- override /{name}: {composed[name]}".'
            )
    for group in ("experiment", "topology", "debug"):
        if group in composed:
            file = f"{group}/{composed.hydra.runtime.choices.get(group) or 'NAME'}.yaml"
            raise Refused(
                f"{group} is a group of configs, chosen with {group}=NAME. "
                f"{file} must begin with the line: # @package _global_"
            )
    hydra_keys.carry_over(composed)
    composed.out = frozen.escape(folder)
    with read_write(composed.hydra):
        composed.hydra.runtime.output_dir = frozen.escape(folder)
    HydraConfig.instance().set_config(composed)
    values = frozen.freeze(composed)
    choices = {group: name for group, name in composed.hydra.runtime.choices.items() if "/" not in group and name}
    plan = Plan(folder, values, frozen.load(values), list(overrides), {"choices": choices})
    plan.hydra = hydra_keys.for_ranks(composed)
    checks.check(plan.config, values)
    _check_nothing_typed_is_ignored(plan)
    return plan


def single_plan(composer: Composer, overrides: Sequence[str]) -> Plan:
    check_single(overrides)
    composed = composer.compose(overrides)
    return make_plan(composed, output_folder(composed, sweep=False), overrides)


def check_single(overrides: Sequence[str]) -> None:
    """Refuse a list of values where there is no -m."""
    for override in parse(overrides):
        if override.is_sweep_override():
            key, _, values = str(override.input_line).partition("=")
            raise Refused(f"{key}={values} is several values. Add -m to sweep over them, or write '{key}=[{values}]'.")


def _check_nothing_typed_is_ignored(plan: Plan) -> None:
    if plan.config.cluster.kind == "local" and not plan.typed & {"cluster", "hydra/launcher"}:
        for key in plan.typed:
            if key.startswith(("cluster.", "hydra.launcher.")) and not key.endswith(".array_parallelism"):
                raise Refused(f"{key} is for SLURM, but the run would start on this machine. Add cluster=slurm.")
    if "train.epochs" in plan.typed and "train.steps" not in plan.typed and plan.config.train.steps:
        if plan.about["choices"].get("debug") is None:
            raise Refused(f"train.steps={plan.config.train.steps} decides the length. Add train.steps=null.")
