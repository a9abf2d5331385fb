"""Turn plain YAML values into the schema's types, or say which key is wrong and what would be right."""

import dataclasses
import math
import operator
import re
import types
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from runner.errors import Refused, nearest

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", types.NoneType: "null"}


@dataclass(frozen=True)
class AtLeast:
    bound: float
    words, holds = "of at least", operator.ge


class Above(AtLeast):
    words, holds = "above", operator.gt


class Below(AtLeast):
    words, holds = "below", operator.lt


def as_number(value: Any) -> Any:
    """`value`, or the number that it spells: YAML writers quote them, and variables hold only text."""
    if isinstance(value, str) and NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return [as_number(item) for item in value] if isinstance(value, list) else value


def convert(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as an instance of the annotation `kind`. `key` names it in an error."""
    try:
        return _convert(kind, value, key)
    except TypeError:
        hint = nearest(value, _words(kind)) if isinstance(value, str) else ""
        hint += " Put it in quotes." if isinstance(value, float) and "text" in _describe(kind) else ""
        raise Refused(f"{key} must be {_describe(kind)}, but is {value!r}.{hint}") from None


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, types.UnionType):
        for option in args:
            try:
                return _convert(option, value, key)
            except TypeError:
                continue
    elif origin is Annotated:
        number = _convert(args[0], value, key)
        if all(limit.holds(number, limit.bound) for limit in args[1:]):
            return number
    elif origin is Literal:
        if value in args:
            return value
    elif origin is list and isinstance(value, list):
        return [_convert(args[0], item, key) for item in value]
    elif origin is dict and isinstance(value, dict | None):  # a section whose lines are commented out is null
        return {name: convert(args[1], item, f"{key}.{name}") for name, item in (value or {}).items()}
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _section(kind, value, f"{key}." if key else "")
    elif type(value) is kind and (kind is not float or math.isfinite(value)):
        return value
    elif type(value) is int and kind in (float, str):
        return kind(value)
    elif type(value) is float and kind is int and value.is_integer():  # 1e5
        return int(value)
    elif kind in (int, float) and isinstance(value, str) and NUMBER.fullmatch(value):
        return _convert(kind, as_number(value), key)
    elif kind is bool and value in ("true", "false"):
        return value == "true"
    raise TypeError


def _section(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    fields = {field.name: field.type for field in dataclasses.fields(kind)}
    for name in () if hasattr(kind, "OPEN") else values.keys() - fields.keys():
        hint = nearest(f"{prefix}{name}", (prefix + field for field in fields))
        raise Refused(f"{prefix}{name} is not a key.{hint} Keys of your own go under vars.")
    for name in fields.keys() - values.keys():
        raise Refused(f"{prefix}{name} is missing from the config.")
    return kind(**{name: convert(fields[name], values[name], prefix + name) for name in fields})


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, args))
    if origin is Annotated:
        return f"{NAMES[args[0]]} {' and '.join(f'{limit.words} {limit.bound}' for limit in args[1:])}"
    if origin is Literal:
        return " or ".join(args)
    if origin is list:
        return "a list such as [a,b]" if args[0] is str else "a list such as [0,2]"
    return NAMES.get(kind, "a section with keys of its own")


def _words(kind: Any) -> list[str]:
    if kind is bool:
        return ["true", "false"]
    return [word for arg in get_args(kind) for word in ([arg] if isinstance(arg, str) else _words(arg))]
