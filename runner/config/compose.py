"""Hydra's side of things: the search path, composing, and its errors in our words."""

import copy
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config import limits, primary, schema
from runner.config.frozen import Frozen, flatten, import_modules, select
from runner.errors import Refused, nearest

SHIPPED = "runner.conf"
# Hydra 1.3 needs its version_base said; 1.4 warns about it.
VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {}
TARGET_GROUPS = ("strategy", "model", "data", "task", "optimizer", "scheduler", "tracker")
OPEN_SECTIONS = ("optimizer.", "scheduler.", "env.", "phases.", "hooks.", "predict.", "tracker.")  # need no +
TEXT_KEYS = {name for name, field in schema.declared() if field.type in (str, str | None)}
TEXT_KEYS |= {"hydra.run.dir", "hydra.sweep.dir"}
UNSET = "runner_unset"


def search_first(config_dir: str | None) -> list[str]:
    """Have Hydra look in `config_dir`, then in ./conf, and only then among the shipped configs. Returns the two."""
    if config_dir and not os.path.isdir(config_dir):
        raise Refused(f"--config-dir: there is no folder {config_dir}.")
    folders = [os.path.abspath(folder) for folder in ("conf", config_dir) if folder and os.path.isdir(folder)]

    class UsersFirst(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for folder in folders:
                search_path.prepend("user", f"file://{folder}")

    Plugins.instance().register(UsersFirst)
    return folders[::-1]


def _read_yaml(file: Any, load: Any = OmegaConf.load) -> Any:
    text = Path(file).read_text(encoding="utf-8") if isinstance(file, str | Path) else file.read()
    stream = io.StringIO(text)
    stream.name = getattr(file, "name", str(file))  # for errors
    with suppress(yaml.YAMLError):  # which `load` reports, with the file's name
        limits.check_yaml(text, stream.name)
    return load(stream)


def _read_header(config_text: str, read: Any = ConfigSource._get_header_dict) -> Any:
    return read(re.sub(r"(?m)^(\ufeff?(---|[ \t]*#(?!\s*@package).*)|\ufeff)", "", config_text))


# Hydra has no public way to change how a file is read. It would expand aliases without limit, and it overlooks
# "# @package" behind a comment, a byte order mark or "---", and then puts the file's keys in the wrong place.
OmegaConf.load = staticmethod(_read_yaml)  # type: ignore[method-assign,assignment]
ConfigSource._get_header_dict = staticmethod(_read_header)  # type: ignore[method-assign]
ConfigStore.instance().store("runner_keys", schema.defaults())


def parse(overrides: Sequence[str]) -> list[Override]:
    parsed = []
    for text in overrides:
        limits.check_override(text)
        try:
            parsed.append(OverridesParser.create().parse_override(text))
        except HydraException as error:
            key, equals, value = text.partition("=")
            hint = f"Quote a value with special characters: \"{key}='{value}'\"" if equals else "Write key=value."
            raise Refused(f"cannot read {text!r}: {str(error).splitlines()[0]}. {hint}") from None
    return parsed


class Composer:
    """Composes configs from the shipped groups and the user's."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.name, self.folders = config_name or "config", search_first(config_dir)
        GlobalHydra.instance().clear()
        hydra.initialize_config_module(SHIPPED, job_name="runner", **VERSION_BASE)
        self.loader: ConfigLoader = GlobalHydra.instance().config_loader()
        with self._explained():
            self.groups = self.loader.list_groups("")
        self.composed: dict[tuple[str, ...], DictConfig] = {}
        self.dropped: list[str] = []  # the keys that the last `compose` took out of what Hydra gave

    @cached_property
    def primary(self) -> str:
        with self._explained():
            return primary.arrange(self.name, self.folders)

    def compose(self, overrides: Sequence[str], *, sweep: bool = False, name: str | None = None) -> DictConfig:
        """The config with Hydra's own node. Without `sweep`, every override must have one value."""
        name, mode = name or self.primary, RunMode.MULTIRUN if sweep else RunMode.RUN
        overrides = [_as_text(text) for text in overrides]
        with self._explained():
            config, overrides = self._load_leniently(name, overrides, mode)
            if "hang_timeout_s" not in config:
                raise primary.not_extending(f"{self.name}.yaml")
            raw: Any = OmegaConf.to_container(config)
            limits.check_interpolations({key: value for key, value in raw.items() if key != "hydra"})
            self.dropped = self._inherited(raw, name, overrides, mode)
            for parent, _, leaf in (key.rpartition(".") for key in self.dropped):
                with open_dict(config):
                    if parent == "data":
                        config.data[leaf] = None
                    else:
                        del OmegaConf.select(config, parent)[leaf]
        return config

    def compose_alike(self, overrides: Sequence[str], varied: Collection[str]) -> DictConfig:
        """`compose`, for one of a sweep's configs. Copying an earlier one and setting values is ten times as fast."""
        keys = [text.partition("=")[0] for text in overrides]
        plain = [
            key in varied and key not in self.groups and not re.search(r"^hydra\.|[/@]|_target_", key) for key in keys
        ]
        shape = tuple(key if is_plain else text for key, text, is_plain in zip(keys, overrides, plain, strict=True))
        if shape not in self.composed:
            self.composed[shape] = self.compose(overrides)
        config = copy.deepcopy(self.composed[shape])
        values = {
            each.key_or_group: each.value() for each in parse(list(map(_as_text, itertools.compress(overrides, plain))))
        }
        # A dict would merge with the earlier run's, and hydra.job.override_dirname would be the earlier run's.
        if any(isinstance(value, dict) for value in values.values()) or re.search(r"\$\{[^}]*override", repr(config)):
            return self.compose(overrides)
        for key, value in values.items():
            OmegaConf.update(config, key, value)
        return config

    def recompose(self, frozen: Frozen, overrides: Sequence[str]) -> DictConfig:
        """A run's frozen config with overrides on top. Each group can be chosen anew."""
        base, typed = copy.deepcopy(frozen), {each.key_or_group: each for each in parse(overrides)}
        for group in typed.keys() & {*TARGET_GROUPS, "cluster"}:
            base[group] = schema.defaults().get(group, {})
        for key, override in typed.items():  # another class takes none of the old one's arguments
            section = key.removesuffix("._target_")
            if isinstance(node := select(base, section), dict) and section != key != override.value():
                if node.get("_target_") != override.value():
                    for argument in [name for name in node if f"{section}.{name}" not in typed]:
                        del node[argument]
        groups = [{group: None} for group in (*TARGET_GROUPS, "backend", "topology", "cluster", "debug")]
        defaults = ["_self_", *groups, {"override hydra/launcher": "runner"}]
        return self.compose(overrides, name=primary.store({"defaults": defaults, **base}))

    def unknown_key(self, key: str, config: DictConfig) -> Refused:
        hint = nearest(key, self._keys(config))
        return Refused(f"{key} is not a key.{hint} To add it, as for an argument of your own class, write +{key}=...")

    def _load(self, name: str, overrides: list[str], mode: RunMode) -> DictConfig:
        return self.loader.load_configuration(config_name=name, overrides=overrides, run_mode=mode)

    def _load_leniently(self, name: str, overrides: list[str], mode: RunMode) -> tuple[DictConfig, list[str]]:
        """Also gives the overrides that Hydra took: a new key in an open section has got its ++."""
        imported = False
        while True:
            try:
                return self._load(name, overrides, mode), overrides
            except MissingConfigException:
                if imported:
                    raise
                imported = True  # a module of `imports` may put the option into the ConfigStore
                import_modules(self._imports(name, overrides))
            except HydraException as error:
                unknown = re.match(r"Could not override '([^']+)'\.\s+(To append|No match)", str(error))
                if not unknown:
                    raise
                overrides = self._adding(unknown[1], overrides, name)

    def _imports(self, name: str, overrides: list[str]) -> list[str]:
        """What `imports` would be, from the primary config, the experiment and the command line alone."""
        typed = {each.key_or_group: each.value() for each in parse(overrides) if not each.is_sweep_override()}
        sources: list[Any] = [ConfigStore.instance().load(f"{name}.yaml").node, typed]
        files = [Path(folder, "experiment", f"{typed.get('experiment')}.yaml") for folder in self.folders]
        sources += [OmegaConf.load(file) for file in files if file.is_file()]
        return [str(module) for source in sources for module in source.get("imports") or []]

    def _inherited(self, raw: Frozen, name: str, overrides: list[str], mode: RunMode) -> list[str]:
        """The arguments that a shipped option gives to a `_target_` which is not its own."""
        marked, keys = [], []
        for group in TARGET_GROUPS:
            option = raw["hydra"]["runtime"]["choices"].get(group)
            if any(Path(folder, group, f"{option}.yaml").exists() for folder in self.folders):
                continue
            shipped = primary.shipped_option(group, option)
            nodes = {group: shipped} | {
                f"{group}.{key}": node for key, node in shipped.items() if isinstance(node, dict)
            }
            targets = {key: node["_target_"] for key, node in nodes.items() if "_target_" in node}
            replaced = [
                key
                for key in targets
                if isinstance(now := select(raw, key), dict) and now != now | {"_target_": targets[key]}
            ]
            replaced += [key for key in targets if key == "data.val" and _has_named_sets(select(raw, key))]
            if "data.train" in replaced:  # nor do the shipped samples validate another dataset
                replaced = list(targets)
            for key in set(replaced):
                keys += [f"{key}.{argument}" for argument in nodes[key]]
                nodes[key].update(
                    {argument: None if value is None else UNSET for argument, value in nodes[key].items()}
                )
            if replaced:
                marked.append(f"{group}={primary.store(shipped, group)}")
        if not marked:
            return []
        # What is still marked after composing again has come from nowhere else.
        again = OmegaConf.to_container(self._load(name, [*overrides, *marked], mode))
        unset = [
            key
            for key in keys
            if select(again, key) in (UNSET, None)
            and key.rpartition(".")[2] in (select(raw, key.rpartition(".")[0]) or {})
        ]
        if "data.val._target_" in unset and not _has_named_sets(select(raw, "data.val")):
            return [key for key in unset if not key.startswith("data.val.")] + ["data.val"]
        return unset

    def _keys(self, config: DictConfig) -> list[str]:
        plain: Any = OmegaConf.to_container(config)
        return [*flatten(plain), *plain, *self.groups]

    def _adding(self, key: str, overrides: list[str], name: str) -> list[str]:
        """The overrides with `key` added to its section, if that is an open one and `key` is no typo."""
        choices = [
            text for text in overrides if text.partition("=")[0] in self.groups and not text.startswith(key + "=")
        ]
        config = self._load(name, choices, RunMode.MULTIRUN)
        section, _, leaf = key.rpartition(".")
        siblings = OmegaConf.select(config, section, default={}) if section else {}
        typo = isinstance(siblings, DictConfig) and any(_slip(leaf, str(other)) for other in siblings)
        added = [f"++{text}" if text.startswith(key + "=") else text for text in overrides]
        if typo or added == overrides or not key.startswith(OPEN_SECTIONS):
            raise self.unknown_key(key, config)
        return added

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = (error.missing_cfg_file or "").rpartition("/")
            options = [name for name in self.loader.get_group_options(group) if not name.startswith("runner_")]
            what = f"{group}={option}" if group else option
            message = f"{what}: no file {option}.yaml.{nearest(option, options)} There are: {', '.join(options)}."
            raise Refused(message) from None
        except yaml.YAMLError as error:
            raise Refused(f"a YAML file cannot be read: {error}") from None
        except UnicodeDecodeError as error:
            start = error.object[:40].decode(errors="ignore").replace("\0", "")
            raise Refused(f"the YAML file that begins {start!r} is not UTF-8. Save it as UTF-8.") from None
        except (HydraException, OmegaConfBaseException, OSError, ValueError) as error:
            if isinstance(refusal := error if isinstance(error, Refused) else error.__cause__, Refused):
                raise refusal from None
            raise Refused(f"{error} {error.__cause__ or ''}".strip()) from None


def _as_text(override: str) -> str:
    """Hydra would read out=1.10 as the number 1.1."""
    key, _, value = override.partition("=")
    looks_typed = re.fullmatch(r"[-+]?[\d._]+([eE][-+]?\d+)?|true|false|nan|-?inf", value, re.IGNORECASE)
    return f"{key}='{value}'" if looks_typed and key.lstrip("+") in TEXT_KEYS else override


def _has_named_sets(node: Any) -> bool:
    """Whether datasets by name were merged into a shipped dataset, none of which has a dataset as an argument."""
    return (
        isinstance(node, dict)
        and str(node.get("_target_")).startswith("runner.zoo.")
        and any(isinstance(each, dict) for each in node.values())
    )


def _slip(typed: str, key: str) -> bool:
    """Whether `typed` looks like a slip of the finger for `key`."""
    return abs(len(typed) - len(key)) <= 1 and len(set(typed) ^ set(key)) <= 1 and typed[:1] == key[:1]
