"""A node is built as Hydra's docs say, apart from the defaults that annotations choose."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest
from hydra.utils import instantiate
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import DictConfig, ListConfig, OmegaConf

from launcher import Refusal
from launcher.targets import Target, convert
from launcher.values import Count, Fraction, Positive


class Box:
    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


def typed(
    config: DictConfig | None = None,
    plain: dict | None = None,
    make: Callable[..., Any] | None = None,
    pair: tuple[int, int] | None = None,
    other=None,
):
    return locals()


def failing(error: str):
    raise {"refusal": Refusal, "own": ZeroDivisionError}[error]("from the constructor")


BOX = f"{__name__}.Box"


def build(target, **node):
    return Target(key="recipe", node={"_target_": f"{__name__}.{target}", **node}).bind()()


def shape(value):
    """What was built, with the type of every container in it."""
    if isinstance(value, Box):
        return "Box", shape(list(value.args)), shape(value.kwargs)
    if isinstance(value, partial):
        return "partial", shape(list(value.args)), shape(value.keywords)
    if isinstance(value, dict | DictConfig):
        return type(value).__name__, {key: shape(value[key]) for key in value}
    if isinstance(value, list | ListConfig):
        return type(value).__name__, list(map(shape, value))
    return value


def nodes(values, **required):
    flags = {"_recursive_": st.booleans(), "_args_": st.lists(values, max_size=2)}
    modes = st.sampled_from(["none", "partial", "object", "all"])
    optional = {"a": values, "b": values, **flags, "_convert_": modes, "_partial_": st.booleans()}
    optional = {key: value for key, value in optional.items() if key not in required}
    return st.fixed_dictionaries({"_target_": st.just(BOX), **required}, optional=optional)


VALUES = st.recursive(
    st.integers(0, 3) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner) | nodes(inner)
    ),
    max_leaves=6,
)


@given(nodes(VALUES, _convert_=st.sampled_from(["none", "all"]), _partial_=st.just(False)))
def test_explicit_convert_matches_hydra_instantiate(node):
    assert shape(Target(key="recipe", node=node).bind()()) == shape(instantiate(node))


@given(st.text("a$\\{}:?", max_size=8).filter(lambda text: text != "???"))
def test_resolved_text_stays_text(text):
    box = build("Box", a=text, b={"c": [text]}, _args_=[text])
    assert (box.args, box.kwargs) == ((text,), {"a": text, "b": {"c": [text]}})
    assert build("typed", config={"c": text})["config"].c == text


def test_each_annotation_chooses_its_arguments_container():
    mapping = {"list": [1], "inner": {"_target_": BOX}}
    got = build("typed", config=mapping, plain=mapping, other=mapping, pair=[1, 2], make=BOX)
    assert isinstance(got["config"], DictConfig) and isinstance(got["config"].inner, Box)
    assert shape(got["plain"]) == shape(got["other"]) == shape({"list": [1], "inner": Box()})
    assert (got["pair"], got["make"]) == ((1, 2), Box)


def test_nested_target_result_is_not_converted():
    config = {"_target_": "omegaconf.OmegaConf.create", "_args_": [{"a": 1}]}
    got = build("typed", other=config, pair=[{"_target_": BOX}, 2])
    assert isinstance(got["other"], DictConfig) and isinstance(got["pair"][0], Box)


def test_without_recursion_a_nested_node_arrives_unbuilt():
    inner = {"_target_": BOX, "a": 1}
    got = build("typed", _recursive_=False, other=inner, plain={"x": [1]})
    assert OmegaConf.is_dict(got["other"]) and instantiate(got["other"]).kwargs == {"a": 1}
    assert shape(got["plain"]) == shape({"x": [1]})


def test_a_callable_argument_is_bound_unless_the_node_says_otherwise():
    assert build("typed", make={"_target_": BOX, "a": 1})["make"](b=2).kwargs == {"a": 1, "b": 2}
    assert build("typed", make={"_target_": BOX, "_partial_": True})["make"] is Box
    assert isinstance(build("typed", other={"_target_": BOX, "_partial_": True})["other"], partial)
    assert isinstance(build("typed", make={"_target_": BOX, "_partial_": False})["make"], Box)


@pytest.mark.parametrize(("error", "kind"), [("refusal", Refusal), ("own", ZeroDivisionError)])
def test_a_nested_constructors_error_is_raised_as_it_is(error, kind):
    with pytest.raises(kind, match="from the constructor"):
        build("Box", a=[{"_target_": f"{__name__}.failing", "error": error}])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            {"a": [{"_target_": f"{__name__}.typed", "plian": {}}]},
            r"Did you mean recipe.a.0.plain\?",
        ),
        ({"a": {"_target_": f"{__name__}.failing"}}, r"Add \+recipe.a.error=VALUE"),
        ({"_convert_": "some"}, "one of none, partial, object, all"),
        ({"_recursive_": "no"}, "true or false"),
    ],
)
def test_bad_argument_is_refused_by_its_key_before_building(node, message):
    with pytest.raises(Refusal, match=message):
        Target(key="recipe", node={"_target_": BOX, **node}).check()


@pytest.mark.parametrize(
    ("value", "annotation", "result"),
    [
        (1e3, Count, 1000),
        (2, Positive, 2.0),
        (7, str, "7"),
        (5, str | int, 5),
        (5, float | str, 5.0),
        ("a", Path, Path("a")),
        ("a", Path | str, "a"),
        ([1, "a"], Sequence[str], ["1", "a"]),
        ([1, 2.5], list[int | str], [1, "2.5"]),
        ([1, 2, 3], tuple[int], (1, 2, 3)),
        ({"a": "b"}, dict[str, int], {"a": "b"}),
        (2, Literal[1, 2], 2),
        ("anything", Box | None, "anything"),
    ],
)
def test_a_value_takes_its_annotated_type(value, annotation, result):
    got = convert("key", value, annotation)
    assert (got, type(got)) == (result, type(result))


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (True, int, "a whole number"),
        (1, bool, "true or false"),
        (1.5, Count, "a whole number of at least 1"),
        (float("inf"), Positive, "a number above 0"),
        (float("nan"), Fraction, "a number of at least 0 and at most 1"),
        (3, Literal[1, 2], "one of 1, 2"),
        (None, str, "text"),
        (3, list[int] | None, "a list, or null"),
    ],
)
def test_a_value_of_another_type_is_refused(value, annotation, message):
    with pytest.raises(Refusal, match=f"it must be {message}.$"):
        convert("key", value, annotation)
