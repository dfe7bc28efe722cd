"""Import the class or function of a `_target_`, and list the arguments that it takes."""

import importlib
import inspect
import typing
from functools import cache
from typing import Any

from launcher.base.errors import Refusal, suggest


def locate(key: str, path: object) -> Any:
    """Import a dotted name. An error raised by the imported module itself is left as it is."""
    if not isinstance(path, str) or not all(part.isidentifier() for part in path.split(".")):
        raise Refusal(f"{key}._target_ must name a class, such as my_module.MyClass; got {path}.")
    found: Any = None
    prefix = ""
    for part in path.split("."):
        name = f"{prefix}.{part}" if prefix else part
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
        else:
            try:
                found = importlib.import_module(name)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise
                raise Refusal(
                    f"{key}._target_={path}: {_explain_missing(found, prefix, part)}"
                ) from None
        prefix = name
    return found


def _explain_missing(parent: object, prefix: str, part: str) -> str:
    if parent is None:
        return f"there is no module {part}.\nRun from the folder that holds it, or install it."
    public = [name for name in dir(parent) if not name.startswith("_")]
    return f"{prefix} has no {part}.\n{suggest(part, public)}"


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
