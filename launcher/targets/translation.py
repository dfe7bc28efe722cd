"""Check a node against its target's signature, and rewrite it for `hydra.utils.instantiate`.

Hydra alone would find a mistyped argument only by calling the constructor, on a rank and perhaps
after hours in a queue. Here it is refused before anything starts, by its config key.

`_args_`, `_partial_`, `_recursive_` and `_convert_` mean what they mean to Hydra. Where a node
leaves them out, each argument's annotation decides: one may get a `DictConfig` and the next a plain
dict. Hydra's flags apply to a whole node, so each mapping or list is wrapped in a small node of its
own, whose target is `as_argument`.
"""

import copy
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from launcher.base.errors import Refusal, suggest
from launcher.targets.conversion import convert
from launcher.targets.introspection import locate, parameters

Factory = Callable[..., Any]
"""A constructor argument of this type gets its `_target_` uncalled, with the arguments bound.

So does each member of a `Mapping[str, Factory]`.
"""

Node = Mapping[str, Any]
_FLAGS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_Mode = Literal["none", "partial", "object", "all"]


def is_set(value: Any) -> bool:
    """Whether a value is more than a placeholder: null, an empty mapping or a null `_target_`."""
    return value not in (None, {}, {"_target_": None})


def escaped(value: Any) -> Any:
    """Escape each `${` in a resolved value, so that OmegaConf does not interpolate it again."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unescaped(value: Any) -> Any:
    """Undo `escaped`. An interpolation that was never escaped stays as it is written."""
    if isinstance(value, dict):
        return {key: unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unescaped(item) for item in value]
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value


def translate(
    key: str, node: Node, given: Collection[str] | None = (), mode: str | None = None
) -> dict[str, Any]:
    """Check a node, and return the node to give to Hydra. `mode` is an inherited `_convert_`.

    `given` lists the arguments that the caller will add. None makes it a partial, which may lack
    any.
    """
    target = locate(key, node.get("_target_"))
    if not callable(target):
        raise Refusal(f"{key}._target_={node['_target_']} is not a class or a function.")
    recursive = convert(f"{key}._recursive_", node.get("_recursive_", True), bool)
    if node.get("_convert_") is not None:
        mode = convert(f"{key}._convert_", str(node["_convert_"]).lower(), _Mode)
    known, takes_others = parameters(target)
    arguments = {}
    for name in (name for name in node if name not in _FLAGS):
        if name not in known and not takes_others:
            options = [option for option in known if option not in (given or ())]
            raise Refusal(
                f"{key}.{name} is not an argument of {node['_target_']}.\n"
                + suggest(name, options, f"{key}.")
            )
        arguments[name] = _argument(f"{key}.{name}", node[name], known.get(name), recursive, mode)
    positional = [
        _argument(f"{key}._args_.{index}", value, None, recursive, mode)
        for index, value in enumerate(convert(f"{key}._args_", node.get("_args_", []), list))
    ]
    if given is not None and not positional:
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in (*arguments, *given):
                raise Refusal(f"{node['_target_']} needs {name}.\nAdd +{key}.{name}=VALUE.")
    # The arguments are in their final forms by then, but "none" would make configs of `_args_`.
    converts = positional and not any(map(_gives_config, [*arguments.values(), *positional]))
    return {
        **arguments,
        "_target_": node["_target_"],
        "_args_": positional,
        "_partial_": given is None,
        "_convert_": "all" if converts else "none",
    }


def _argument(
    key: str, value: Any, parameter: inspect.Parameter | None, recursive: bool, mode: str | None
) -> Any:
    """Check and convert one argument. A mapping or a list is wrapped in an `as_argument` node."""
    annotation = parameter.annotation if parameter else Any
    options = (annotation, *typing.get_args(annotation))
    if recursive and isinstance(value, dict) and typing.get_args(annotation) == (str, Factory):
        named = {name: _factory(f"{key}.{name}", each, None, mode) for name, each in value.items()}
        members = {name: each for name, each in named.items() if each}
        wrapper = {"as_tuple": False, "_recursive_": True, "_convert_": "all"}
        return {"_target_": f"{__name__}.{as_argument.__name__}", "value": members, **wrapper}
    if parameter and Factory in options and (recursive or not isinstance(value, dict)):
        return _factory(key, value, parameter.default, mode)
    if value is None and parameter and parameter.default is None:
        return None
    if _is_node(value) and recursive:
        return _nested(key, value, mode)
    if not _is_node(value):
        value = convert(key, value, annotation)
    if not isinstance(value, dict | list | tuple):
        return value

    wants_config = any(getattr(o, "__module__", "").startswith("omegaconf.") for o in options)
    wants_plain = any((typing.get_origin(o) or o) in (dict, list) for o in options)
    is_unbuilt = not recursive and _holds_node(value) and not wants_plain
    own_mode = mode or ("none" if wants_config or is_unbuilt else "all")
    return {
        "_target_": f"{__name__}.{as_argument.__name__}",
        "value": _nested(key, value, mode) if recursive else value,
        "as_tuple": isinstance(value, tuple) and own_mode != "none",
        "_recursive_": recursive and _holds_node(value),
        "_convert_": own_mode,
    }


def as_argument(value: Any, as_tuple: bool) -> Any:
    """The identity function that a wrapped argument's node calls. It restores a tuple."""
    return tuple(value) if as_tuple else value


def plain_arguments(translated: Node) -> dict[str, Any] | None:
    """The keywords that Hydra would pass, if they are plain data and it has nothing to build."""
    arguments = {name: value for name, value in translated.items() if name not in _FLAGS}
    for name, value in arguments.items():
        if isinstance(value, dict) and "as_tuple" in value:
            if value["_recursive_"] or value["_convert_"] != "all":
                return None
            arguments[name] = as_argument(copy.deepcopy(value["value"]), value["as_tuple"])
        elif not isinstance(value, str | int | float | None):
            return None
    return None if translated["_args_"] else arguments


def _gives_config(argument: Any) -> bool:
    return isinstance(argument, dict) and "as_tuple" in argument and argument["_convert_"] == "none"


def _nested(key: str, value: Any, mode: str | None) -> Any:
    """Translate every node with a `_target_` inside a value."""
    if isinstance(value, list | tuple):
        return [_nested(f"{key}.{index}", item, mode) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not _is_node(value):
        return {name: _nested(f"{key}.{name}", item, mode) for name, item in value.items()}
    is_partial = convert(f"{key}._partial_", value.get("_partial_", False), bool)
    return translate(key, value, None if is_partial else (), mode)


def _factory(key: str, value: Any, default: Any, mode: str | None) -> Any:
    """The node for a `Factory` argument: the class itself, or a partial if it has arguments."""
    if not is_set(value):
        return None
    node = value if isinstance(value, dict) else {"_target_": value}
    if node.get("_target_") is None and inspect.isclass(default):
        node = {**node, "_target_": f"{default.__module__}.{default.__qualname__}"}
    if node.keys() - {"_partial_"} == {"_target_"} and node.get("_partial_", True):
        translate(key, node, None)  # for its checks
        return {"_target_": "hydra.utils.get_object", "path": node["_target_"]}
    return _nested(key, {"_target_": None, "_partial_": True, **node}, mode)


def _is_node(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" in value


def _holds_node(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return _is_node(value) or (
        isinstance(value, dict | list | tuple) and any(map(_holds_node, items))
    )
