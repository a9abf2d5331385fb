"""Input past any sensible size is refused before Hydra and OmegaConf spend minutes and gigabytes on it."""

import re
from functools import cache
from typing import Any

import yaml

from runner.errors import Refused

MAX_DEPTH = 24  # of nested sections and lists, and of interpolations that name each other
MAX_VALUES = 10_000  # in one file or key, with aliases and interpolations expanded
MAX_CHARACTERS = 2_000_000
MAX_RUNS = 10_000
Size = tuple[int, int, int]  # values, characters, depth


def check_yaml(text: str, name: str) -> None:
    anchors: dict[str | None, Size] = {}
    opened: list[tuple[str | None, list[Size]]] = [(None, [])]
    _check(name, (0, len(text), 0))
    for number, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
        anchor = getattr(event, "anchor", None)
        _check(name, (number // 4, 0, len(opened) - 1))
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((anchor, []))
        elif isinstance(event, yaml.AliasEvent):  # to an anchor that is not closed yet, it has no end
            opened[-1][1].append(anchors.get(anchor, (0, 0, MAX_DEPTH * any(anchor == each for each, _ in opened))))
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, parts = (anchor, [(0, len(event.value), -1)]) if hasattr(event, "value") else opened.pop()
            anchors[anchor] = _check(name, _joined(parts))
            opened[-1][1].append(anchors[anchor])


def check_override(text: str) -> None:
    name, _, value = text.partition("=")
    depth = 0
    for bracket in re.findall(r"[][{}()]", re.sub(r"'[^']*'|\"[^\"]*\"", "", value)):
        depth += 1 if bracket in "[{(" else -1
        _check(name, (0, 0, depth))
    _check(name[:60], (0, 0, name.count(".")))
    for arguments in re.findall(r"\brange\(([^()]*)\)", value):
        given = [argument.strip().rpartition("=") for argument in arguments.split(",")]
        names = ["stop"] if len(given) == 1 else ["start", "stop", "step"]
        try:
            at = {"start": 0.0, "step": 1.0} | {
                k.strip() or n: float(v) for n, (k, _, v) in zip(names, given, strict=False)
            }
        except ValueError:  # Hydra says what is wrong with it
            continue
        if not abs(at.get("stop", 0) - at["start"]) <= MAX_RUNS * abs(at["step"]):
            raise too_many_runs()


def check_interpolations(config: dict[str, Any]) -> None:
    """`config` is not resolved. Any word in an interpolation that names a key counts as that key's value."""

    def at(path: tuple[str, ...]) -> tuple[tuple[str, ...], Any]:
        node: Any = config
        for depth, part in enumerate(path):
            if isinstance(node, str):  # another interpolation leads on from here
                return path[:depth], node
            children = dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, dict) else {}
            node = children.get(part, children.get(int(part)) if part.isdigit() else None)
        return path, node

    @cache
    def size(path: tuple[str, ...], depth: int) -> Size:
        path, node = at(path)
        _check(".".join(path), (0, 0, depth))
        if isinstance(node, dict | list):
            named = [(*path, str(key)) for key in (node if isinstance(node, dict) else range(len(node)))]
        else:
            inside = re.sub(r"\$\{[\w.]+:", "${", "".join(str(node).partition("${")[1:]))
            words = [
                re.findall(r"(\.*)([\w.-]+)", re.sub(r"\[(\w+)\]", r".\1", part))
                for part in re.findall(r"\$\{([^${}]*)", inside)
            ]
            named = [(*path[: -len(dots) if dots else 0], *word.split(".")) for each in words for dots, word in each]
        own = (0, 0 if isinstance(node, dict | list) else len(str(node)), 0)
        values, characters, _ = _joined([own, *(size(each, depth + 1) for each in named if each != path)])
        return _check(".".join(path), (values, characters, 0))

    for name in config:
        if "${" in repr(config[name]):
            size((name,), 0)


def too_many_runs() -> Refused:
    return Refused(f"the sweep has more runs than the limit of {MAX_RUNS}.")


def _joined(parts: list[Size]) -> Size:
    values, characters, depths = zip((1, 0, -1), *parts, strict=True)
    return sum(values), sum(characters), 1 + max(depths)


def _check(name: str, size: Size) -> Size:
    if size[2] > MAX_DEPTH:
        raise Refused(f"{name} is nested more than {MAX_DEPTH} deep, or refers to itself.")
    if size[0] > MAX_VALUES or size[1] > MAX_CHARACTERS:
        limits = f"{MAX_VALUES} values or {MAX_CHARACTERS} characters"
        raise Refused(f"{name} expands to more than {limits}. Keep large tables in a file that your code reads.")
    return size
