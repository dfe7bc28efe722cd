import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.overrides import key_of
from launcher.config.resumption import merge_overrides

KEYS = ["train.steps", "+recipe.width", "optimizer.lr", "cluster.time", "hardware.devices"]
OVERRIDES = st.dictionaries(st.sampled_from(KEYS), st.integers(1, 3))


def typed(values):
    return [f"{key}={value}" for key, value in values.items()]


@given(OVERRIDES, OVERRIDES)
def test_merged_overrides_keep_the_last_value_of_each_key(first, second):
    merged = merge_overrides(typed(first), typed(second))
    assert sorted(merged) == sorted(typed(first | second))
    assert len(set(map(key_of, merged))) == len(merged)


def test_another_option_drops_the_earlier_options_keys():
    earlier = ["strategy=fsdp", "strategy.hybrid=true", "hardware.devices=2", "train.epochs=3"]
    later = ["strategy=ddp", "hardware=cpu", "train.steps=9"]
    assert merge_overrides(earlier, later) == ["hardware.devices=2", *later]
    assert "strategy.hybrid=true" in merge_overrides(earlier, ["strategy=fsdp"])


@pytest.mark.cpu_only
def test_checkpoint_load_lists_the_files_that_have_changed(cli):
    def notices(name, load):
        run = cli.train(name, *job, f"checkpoint.load={load}", "train.steps=4")
        assert (run.path / ".launcher/code-1/project/own.py").is_file()
        return [notice for notice in run.record["notices"] if "code has changed" in notice]

    source = cli.write("own.py", "from tests.recipes import Line\n")
    job = ["recipe=line", "recipe._target_=own.Line"]
    first = cli.train("first", *job, "train.steps=2", "checkpoint.keep=2")
    assert notices("same", "first") == []

    source.write_text(source.read_text() + "EDITED = True\n")
    (notice,) = notices("edited", "first")
    assert "first was trained, in own.py." in notice

    cli("resume", "first", "train.steps=3").expect(0)
    assert notices("latest", "first") == []
    assert len(notices("earlier", "first/checkpoints/step-000002")) == 1
    shutil.copytree(first.path / "checkpoints/step-000002", cli.folder / "outputs/bare")
    assert notices("alone", "outputs/bare") == []
