from hypothesis import given
from hypothesis import strategies as st

from launcher.config.overrides import key_of
from launcher.config.resumption import on_top

KEYS = ["train.steps", "+recipe.width", "optimizer.lr", "cluster.time", "hardware.devices"]
OVERRIDES = st.dictionaries(st.sampled_from(KEYS), st.integers(1, 3))


def typed(values):
    return [f"{key}={value}" for key, value in values.items()]


@given(OVERRIDES, OVERRIDES)
def test_two_resumes_come_to_each_key_once_with_its_last_value(first, second):
    merged = on_top(typed(first), typed(second))
    assert sorted(merged) == sorted(typed(first | second))
    assert len(set(map(key_of, merged))) == len(merged)


def test_another_option_drops_the_earlier_options_keys():
    earlier = ["strategy=fsdp", "strategy.hybrid=true", "hardware.devices=2", "train.epochs=3"]
    later = ["strategy=ddp", "hardware=cpu", "train.steps=9"]
    assert on_top(earlier, later) == ["hardware.devices=2", *later]
    assert "strategy.hybrid=true" in on_top(earlier, ["strategy=fsdp"])
