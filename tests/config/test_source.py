import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.overrides import normalise, parse
from tests.support.ranks import plan_for


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("32-true", "32"), ("fp32", "32"), ("16-mixed", "16"), ("fp16", "16"), ("bf16-mixed", "bf16")],
)
def test_precision_aliases_give_the_same_plan(spelling, name):
    other, usual = plan_for(f"precision={spelling}"), plan_for(f"precision={name}")
    assert (other.config, other.choices) == (usual.config, usual.choices)


DOUBLINGS = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("a: [1\nb: 2", "line 2"),
        ("steps:3", "a space after each colon"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("# " + "x" * (2 << 20), "over the limit"),
        ("k0: &k0 [1]\n" + DOUBLINGS, "limit"),
    ],
    ids=["syntax", "colon", "deep", "large", "aliases"],
)
@pytest.mark.cpu_only
def test_bad_config_file_is_refused_with_its_name_and_cause(cli, content, phrase):
    cli.write("conf/experiment/bad.yaml", content)
    cli("experiment=bad").refused("bad.yaml", phrase)


@given(st.from_regex(r"[a-z0-9][a-z0-9@&|*,\[\]_. -]{0,20}[a-z0-9\]]", fullmatch=True))
def test_slurms_own_syntax_needs_no_quotes(value):
    if value not in ("true", "false", "null"):
        assert parse(normalise(f"cluster.exclude={value}")).value() == value
