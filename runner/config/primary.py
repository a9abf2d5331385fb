"""The primary config: the user's conf/config.yaml or ours, with its defaults in the order that users expect."""

import itertools
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.errors import Refused

BASE = "runner_base"
SHIPPED = Path(__file__).parents[1] / "conf"
# These come after the primary config's own values. In runner_base they would come before, and a
# `train.steps` in the user's file would quietly beat that of debug=smoke.
LAST_GROUPS = ("topology", "experiment", "debug")
MISPLACED = (".", "config", "configs")
_numbers = itertools.count()


def arrange(name: str, folders: list[str]) -> str:
    """Store the config `name` from the first folder that has it. Returns the name to compose."""
    name = name.removesuffix(".yaml")
    if not folders:
        _refuse_misplaced(name)
    for folder in (*map(Path, folders), SHIPPED):
        if (file := folder / f"{name}.yaml").exists():
            break
        if (folder / f"{name}.yml").exists():
            raise Refused(f"Hydra reads only files that end in .yaml. Rename {folder / name}.yml.")
    else:
        raise Refused(
            f"there is no {name}.yaml in {' or '.join(folders) or 'conf/'}. Name its folder with --config-dir."
        )
    content: Any = OmegaConf.to_container(OmegaConf.load(file))
    listed = content.get("defaults") if isinstance(content, dict) else None
    if not isinstance(listed, list) or not any(isinstance(entry, str) and entry != "_self_" for entry in listed):
        raise not_extending(str(file))
    keys = [next(iter(entry)) if isinstance(entry, dict) else entry for entry in listed]
    overrides = [entry for key, entry in zip(keys, listed, strict=True) if key.startswith("override ")]
    own = sorted((entry for entry in listed if entry not in overrides), key=lambda entry: entry != BASE)
    last = [{group: None} for group in LAST_GROUPS if group not in keys]
    content["defaults"] = [*own, *["_self_"] * ("_self_" not in own), *last, *overrides]
    return store(content)


def shipped_option(group: str, option: str | None) -> dict[str, Any]:
    """The content of one of our own options, with those that it extends. Empty if there is none."""
    file = SHIPPED / group / f"{option}.yaml"
    content: dict[str, Any] = yaml.load(file.read_bytes(), yaml.CSafeLoader) if file.is_file() else {}
    for extended in content.pop("defaults", []):
        content = shipped_option(group, extended) | content
    return content


def store(content: dict[str, Any], group: str | None = None) -> str:
    """Give Hydra a config under a new name, and return that. Hydra 1.4 objects to a name being stored twice."""
    name = f"runner_stored_{next(_numbers)}"
    ConfigStore.instance().store(name, content, group)
    return name


def _refuse_misplaced(name: str) -> None:
    """Or the shipped example would train in place of the user's experiment."""
    for folder in MISPLACED:
        if (file := Path(folder, f"{name}.yaml")).is_file() and BASE.encode() in file.read_bytes():
            raise Refused(
                f"{file} would not be read. Start from the folder that holds conf/, or add --config-dir {folder}"
            )


def not_extending(file: str) -> Refused:
    return Refused(f"{file} must extend {BASE}. Begin it with: defaults: [{BASE}, _self_]")
