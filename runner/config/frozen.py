"""The frozen config: plain data with every interpolation resolved, except those that read the environment.

Those stay as text, so that a token reaches the node that needs it and never the run's folder.
"""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import omegaconf
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from runner.config import limits
from runner.config.schema import Config, declared
from runner.config.typed import convert
from runner.errors import Refused

Frozen = dict[str, Any]

LIGHTNING_PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16", "32-true": "fp32", "32": "fp32", "16": "fp16"}
ONLY_AT_LAUNCH = re.compile(r"\$\{(now:|hydra[:.])[^${}]*\}")
NEEDS_THE_NODE = "<reads the environment>"
# OmegaConf 2.4 gives the function its old name back, and warns about the other.
_register: Any = OmegaConf.register_new_resolver if omegaconf.__version__ < "2.4" else OmegaConf.register_resolver


def freeze(composed: DictConfig) -> Frozen:
    raw: Any = OmegaConf.to_container(composed, resolve=False, enum_to_str=True)
    import_modules(convert(list[str], raw["imports"], "imports"))
    with _environment_withheld():
        frozen = {key: _freeze(composed, key, raw[key]) for key in raw if key != "hydra"}
    _fill_implied(frozen)
    return frozen


def load(frozen: Frozen, *, on_node: bool = False) -> Config:
    """The typed config. Only `on_node` are the keys for users' code resolved."""
    wanted = [name for name, field in declared() if on_node or not field.metadata["on_node"]]
    resolved = {}
    if pending := [name for name in wanted if "${" in repr(select(frozen, name))]:
        limits.check_interpolations(frozen)
        import_modules(frozen["imports"])
        tree = OmegaConf.create(frozen)
        for name in pending:
            with _naming(name):
                value = OmegaConf.select(tree, name)
                resolved[name] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    config: Config = convert(Config, changed(frozen, resolved))
    return config


def resolve_environment(frozen: Frozen) -> dict[str, str]:
    """`env`, without the user's `imports` if that can be: they may import torch, which reads some variables once."""
    if re.search(r"\$\{(?!oc\.)[\w.]+:", repr(frozen["env"])):
        import_modules(frozen["imports"])
    with _naming("env"):
        resolved = OmegaConf.to_container(OmegaConf.create(frozen).env, resolve=True) if frozen["env"] else {}
    return {name: str(value) for name, value in convert(dict[str, str], resolved, "env").items()}


def select(frozen: Any, key: str) -> Any:
    for part in key.split("."):
        frozen = frozen.get(part) if isinstance(frozen, dict) else None
    return frozen


def changed(frozen: Frozen, changes: dict[str, Any]) -> Frozen:
    """A copy with the dotted keys of `changes` set."""
    copy = dict(frozen)
    for key, value in changes.items():
        head, _, rest = key.partition(".")
        copy[head] = changed(copy[head], {rest: value}) if rest else value
    return copy


def flatten(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in node.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def escape(value: Any) -> Any:
    """`value` in a form that OmegaConf reads as it stands, even if it looks like an interpolation."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, os.PathLike):
        return escape(os.fspath(value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def import_modules(names: list[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise Refused(f"imports: {name} cannot be imported: {type(error).__name__}: {error}") from None


def _freeze(parent: Any, key: Any, raw: Any, prefix: str = "") -> Any:
    if "${" not in repr(raw) and "???" not in repr(raw):
        return raw
    name = f"{prefix}{key}"
    if isinstance(raw, dict):
        return {child: _freeze(parent[key], child, item, f"{name}.") for child, item in raw.items()}
    if isinstance(raw, list):
        return [_freeze(parent[key], index, item, f"{name}.") for index, item in enumerate(raw)]
    with _naming(name):
        try:
            value = parent[key]
            if isinstance(value, DictConfig | ListConfig):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            if NEEDS_THE_NODE not in str(error):
                raise
            return ONLY_AT_LAUNCH.sub(lambda found: _resolve_at(parent, key, found[0], raw), raw)
    return escape(value)


def _resolve_at(parent: Any, key: Any, interpolation: str, raw: str) -> str:
    parent[key] = interpolation
    try:
        return str(escape(parent[key]))
    finally:
        parent[key] = raw


def _fill_implied(frozen: Frozen) -> None:
    """Spell out what follows from other keys, so that two spellings of one experiment compare equal."""
    for name in ("task", "optimizer", "scheduler", "tracker", "phases", "hooks"):
        frozen[name] = frozen.get(name) or {}
    frozen["precision"] = LIGHTNING_PRECISIONS.get(str(frozen["precision"]), frozen["precision"])
    if frozen["objective"] is None:
        val = select(frozen, "data.val")
        first_set = list(val)[:1] if isinstance(val, dict) and "_target_" not in val else []
        last_phase = list(frozen["phases"])[-1:]
        frozen["objective"] = "/".join(map(str, ["val" if val else "train", *first_set, *last_phase, "loss"]))
    if frozen["objective_mode"] is None:
        if not str(frozen["objective"]).endswith("loss"):
            raise Refused(f"objective={frozen['objective']} needs objective_mode=max or objective_mode=min.")
        frozen["objective_mode"] = "min"


@contextmanager
def _environment_withheld() -> Iterator[None]:
    def withheld(*args: Any) -> None:
        raise LookupError(NEEDS_THE_NODE)

    _register("oc.env", withheld, replace=True)
    try:
        yield
    finally:
        _register("oc.env", oc.env, replace=True)


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key or key}: {str(error).splitlines()[0]}") from None
