import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import Refusal
from launcher.reports.filters import MISSING, Condition


@pytest.mark.parametrize(
    ("text", "value", "holds"),
    [
        ("lr=1e-3", 0.001, True),
        ("precision=16,32", "16", True),
        ("precision=16", "bf16", False),
        ("ema=null", None, True),
        ("ema=null", MISSING, False),
        ("shuffle=True", True, True),
        ("shuffle=1", True, False),
        ("model=*Smol*", "org/SmolLM2", True),
        ("betas=[0.9,0.95]", [0.9, 0.95], True),
        ("name='a,b'", "a,b", True),
        ("name!=a,b", "c", True),
        ("name!=a", MISSING, True),
        ("eval_loss<2", None, False),
    ],
)
def test_condition(text, value, holds):
    assert Condition.parse(text).holds_for(value) == holds


@given(*[st.floats(allow_nan=False) | st.integers(-9, 9)] * 2)
def test_numbers_compare_as_in_python(value, bound):
    found = [Condition.parse(f"x{op}{bound}").holds_for(value) for op in ("<", ">=", "=", "!=")]
    assert found == [value < bound, value >= bound, value == bound, value != bound]


def test_order_needs_a_number():
    with pytest.raises(Refusal, match="Give a number"):
        Condition.parse("lr<small")
