"""Turning `_target_` nodes into the user's objects, with errors that name the key and its YAML file."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException

from runner.config.frozen import escape
from runner.config.schema import Node
from runner.config.typed import as_number
from runner.errors import Refused, nearest

# Hydra 1.4 asks which targets may run. A config is trusted here, like the code that it names.
_ANY_TARGET = getattr(hydra.utils, "UNSAFE_DISABLE_EXECUTION_CHECKS", None)
_OPTIONS = {"_execution_whitelist_": _ANY_TARGET} if _ANY_TARGET else {}
# An annotation may name what is imported for type checkers alone. 3 is annotationlib.Format.FORWARDREF.
_UNRESOLVED: dict[str, Any] = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}


def factory(key: str, node: Node) -> "functools.partial[Any]":
    """The target, with the node's arguments bound and checked against its signature."""
    with _explained(key):
        made = hydra.utils.instantiate({"_convert_": "all", **escape(node), "_partial_": True}, **_OPTIONS)
    # Hydra's own kind of partial inspects every result, which would double the step time of a small model.
    bound = functools.partial(made.func, *made.args, **made.keywords)
    if signature := _signature(bound.func):
        for name in bound.keywords.keys() & signature.parameters:
            if _takes_only_numbers(signature.parameters[name]):
                bound.keywords[name] = as_number(bound.keywords[name])
        try:
            signature.bind_partial(*bound.args, **bound.keywords)
        except TypeError as error:
            hints = "".join(
                nearest(name, signature.parameters) for name in bound.keywords.keys() - signature.parameters
            )
            takes = ", ".join(signature.parameters)
            raise Refused(f"{_where(key)}: {node['_target_']} {error}.{hints} It takes: {takes}.") from None
    return bound


def create(key: str, node: Node, *args: Any) -> Any:
    return call(key, factory(key, node), *args)


def call(key: str, bound: "functools.partial[Any]", *args: Any, **kwargs: Any) -> Any:
    if unfilled := [name for name in missing(bound)[len(args) :] if name not in kwargs]:
        raise Refused(f"{_where(key)}: {_name(bound)} needs the argument {unfilled[0]}. Add {key}.{unfilled[0]}.")
    with _explained(key):
        return bound(*args, **kwargs)


def function(key: str, node: Node, *methods: str) -> Callable[..., Any]:
    """The target itself if it is a function that awaits more arguments; else what calling it returns.

    That must be callable, or have one of `methods`.
    """
    bound = factory(key, node)
    direct = node.get("_partial_") or (missing(bound) and not inspect.isclass(bound.func))
    made = bound if direct else call(key, bound)
    if not callable(made) and not any(hasattr(made, method) for method in methods):
        raise Refused(f"{_where(key)}: {_name(bound)} gives a {type(made).__name__}, which cannot be called.")
    return made  # type: ignore[no-any-return]


def missing(bound: "functools.partial[Any]") -> list[str]:
    """The arguments that the config has left for us to give."""
    parameters = parameters_of(bound).values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def accepts(bound: "functools.partial[Any]", name: str, through_keywords: bool = False) -> bool:
    """Whether the target has this argument and the config has not set it."""
    parameters = parameters_of(bound.func)
    passed_on = through_keywords and any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return (name in parameters or passed_on) and name not in bound.keywords


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    return signature.parameters if (signature := _signature(target)) else {}


def _takes_only_numbers(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return type(parameter.default) in (int, float)
    types = set(re.findall(r"\w+", str(parameter.annotation)))
    return bool(types & {"int", "float"}) and not types & {"str", "Any", "Literal"}


def _signature(target: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(target, **_UNRESOLVED)
    except ValueError:  # written in C
        return None


def _name(bound: "functools.partial[Any]") -> str:
    return getattr(bound.func, "__name__", str(bound.func))


def _where(key: str) -> str:
    group = key.partition(".")[0]
    option = HydraConfig.get().runtime.choices.get(group) if HydraConfig.initialized() else None
    return f"{key} (from {group}/{option}.yaml)" if option else key


@contextmanager
def _explained(key: str) -> Iterator[None]:
    """Mistakes in the config lose their traceback. Errors in the user's code keep it."""
    try:
        try:
            yield
        except InstantiationException as error:
            cause: BaseException = error
            while cause.__cause__ and isinstance(cause, InstantiationException | ImportError):
                cause = cause.__cause__
            module, _, name = str(getattr(cause, "name", "")).rpartition(".")
            if isinstance(cause, ModuleNotFoundError) and module in sys.modules and "locating" in str(error):
                hint = nearest(name, dir(sys.modules[module]))
                raise Refused(f"{_where(key)}: {module}.{name} does not exist.{hint}") from None
            if isinstance(cause, InstantiationException | ImportError | AttributeError):
                raise Refused(f"{_where(key)}: {str(error).splitlines()[0].split(', set env')[0]}: {cause}") from None
            raise cause from None
    except (FileNotFoundError, IsADirectoryError, PermissionError, Refused) as error:
        raise Refused(str(error) if str(error).startswith(key) else f"{_where(key)}: {error}") from None
    except Exception as error:
        error.add_note(f"while building {_where(key)}")
        raise
