"""Turn config nodes into objects. Every `_target_` is resolved here, and nowhere else."""

import importlib
import importlib.metadata
import inspect
import typing
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

from packaging.specifiers import SpecifierSet

from launcher.base.errors import Refusal, suggest
from launcher.runs.settings import SHARED_KEYS
from launcher.values import convert

Factory = Callable[..., Any]
"""A constructor argument of this type gets its `_target_` uncalled, with the arguments bound."""

Node = Mapping[str, Any]
T = TypeVar("T")
_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")


def locate(key: str, path: object) -> Any:
    """Import a dotted name. An error raised by the imported module itself is left as it is."""
    if not isinstance(path, str) or not all(part.isidentifier() for part in path.split(".")):
        raise Refusal(f"{key}._target_ must name a class, such as my_module.MyClass; got {path}.")
    found: Any = None
    reached = ""
    for part in path.split("."):
        name = f"{reached}.{part}" if reached else part
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
        else:
            try:
                found = importlib.import_module(name)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise
                raise Refusal(f"{key}._target_={path}: {_absent(found, reached, part)}") from None
        reached = name
    return found


def _absent(parent: object, reached: str, part: str) -> str:
    if parent is None:
        return f"there is no module {part}.\nRun from the folder that holds it, or install it."
    public = [name for name in dir(parent) if not name.startswith("_")]
    return f"{reached} has no {part}.\n{suggest(part, public)}"


def bind(key: str, node: Node, given: tuple[str, ...] | None = ()) -> "partial[Any]":
    """The node's target with its arguments checked and bound.

    `given` names the arguments that the caller will add; None, any that are still missing.
    """
    return partial(_construct, key, *_checked(key, node, given))


def plugin_class(group: str, node: Node, base: type[T]) -> type[T]:
    target = locate(group, node.get("_target_"))
    if not (isinstance(target, type) and issubclass(target, base)):
        package = ".".join(base.__module__.split(".")[:-1])
        raise Refusal(
            f"{group}._target_={node['_target_']} must be a subclass of {package}.{base.__name__}."
        )
    return target


def build_plugin(group: str, node: Node, base: type[T], **given: Any) -> T:
    plugin_class(group, node, base)
    plugin: T = bind(group, node, tuple(given))(**given)
    return plugin


def unused_keys(key: str, node: Node) -> list[str]:
    """The group's shared keys that are set although the chosen plugin does not take them."""
    taken = parameters(locate(key, node.get("_target_")))[0]
    return [name for name in SHARED_KEYS[key] if name not in taken and is_set(node.get(name))]


def is_set(value: Any) -> bool:
    return value not in (None, {}, {"_target_": None})


def _checked(
    key: str, node: Node, given: tuple[str, ...] | None
) -> tuple[Any, list[Any], dict[str, Any]]:
    target = locate(key, node.get("_target_"))
    if not callable(target):
        raise Refusal(f"{key}._target_={node['_target_']} is not a class or a function.")
    known, open_ended = parameters(target)
    shared = SHARED_KEYS.get(key, {})
    arguments = {}
    for name, value in node.items():
        if name in _HYDRA_KEYS or (name in shared and not (name in known and is_set(value))):
            continue
        if name in known:
            arguments[name] = _argument(f"{key}.{name}", value, known[name])
        elif open_ended:
            arguments[name] = value
        else:
            options = [option for option in known if option not in (given or ())]
            raise Refusal(
                f"{key}.{name} is not an argument of {node['_target_']}.\n"
                + suggest(name, options, f"{key}.")
            )
    positional = list(node.get("_args_", ()))
    if given is not None and not positional:
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in (*arguments, *given):
                raise Refusal(f"{node['_target_']} needs {name}.\nAdd +{key}.{name}=VALUE.")
    return target, positional, arguments


def _argument(key: str, value: Any, parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if annotation == Factory or Factory in typing.get_args(annotation):
        return _factory(key, value, parameter.default)
    if value is None and parameter.default is None:
        return None
    if isinstance(value, dict) and "_target_" in value:
        return value
    return convert(key, value, annotation)


def _factory(key: str, value: Any, default: Any) -> Any:
    if not is_set(value):
        return None
    node = value if isinstance(value, dict) else {"_target_": value}
    if node.get("_target_") is None and inspect.isclass(default):
        node = {**node, "_target_": f"{default.__module__}.{default.__qualname__}"}
    target, positional, arguments = _checked(key, node, None)
    if not (positional or arguments):
        return target
    return partial(target, *_build(key, positional), **_build(key, arguments))


def _construct(
    key: str, target: Any, positional: list[Any], arguments: dict[str, Any], /, **given: Any
) -> Any:
    return target(*_build(key, positional), **{**_build(key, arguments), **given})


def _build(key: str, value: Any) -> Any:
    """Instantiate the nodes nested in an argument."""
    if isinstance(value, list):
        return [_build(key, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _build(f"{key}.{name}", item) for name, item in value.items()}
    return _factory(key, value, None) if value.get("_partial_") else bind(key, value)()


@cache
def parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """A callable's named parameters, and whether it takes others too.

    A constructor with `**kwargs` is taken to hand them to its base class.
    """
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(c)["__init__"] for c in target.__mro__[:-1] if "__init__" in vars(c)]
    known: dict[str, inspect.Parameter] = {}
    open_ended = False
    for depth, function in enumerate(functions):
        try:
            listed = list(inspect.signature(function).parameters.values())
        except ValueError:  # written in C
            return known, True
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except (NameError, TypeError):  # annotations that only a type checker can resolve
            hints = {}
        for parameter in listed[inspect.isclass(target) :]:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                # A subclass may supply what its base requires.
                optional = depth > 0 and parameter.default is parameter.empty
                default = None if optional else parameter.default
                annotation = hints.get(parameter.name, Any)
                known.setdefault(
                    parameter.name, parameter.replace(annotation=annotation, default=default)
                )
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed)
        if not open_ended:
            break
    return known, open_ended


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(
    who: str, distribution: str, versions: str = "", error: type[Refusal] = Refusal
) -> None:
    """Refuse unless a library is installed in a suitable version. It is not imported."""
    version = installed_version(distribution)
    if version is None or not SpecifierSet(versions).contains(version, prereleases=True):
        state = f"{version} is installed" if version else "it is not installed"
        raise error(
            f"{who} needs {distribution}{versions}, and {state}.\n"
            f"Run: pip install '{distribution}{versions}'"
        )
