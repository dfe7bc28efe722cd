import pytest

FAULTY = """
from launcher.strategies import DDP

class ClipsTwiceAsHard(DDP):
    def step(self, clip):
        return super().step(lambda optimizer, norm: clip(optimizer, 2 * norm))

class DoublesTheGradient(DDP):
    def backward(self, loss, last):
        super().backward(2 * loss, last)
"""


def verdicts(result):
    rows = result.out.split("\n\n")[1].splitlines()[1:]
    return {tuple(row.split()[:2]): row.split()[-1] for row in rows}


def test_everything_installed_is_tried_and_dropout_passes(cli):
    result = cli("verify", "recipe=line", "recipe._target_=tests.recipes.Dropped").expect(0)
    found = verdicts(result)
    assert len(found) == 25 and set(found.values()) == {"ok"}
    assert "left out: strategy=hpu_parallel" in result.out
    assert not (cli.folder / "outputs").exists()


def test_batch_norm_passes_on_two_ranks(cli):
    narrowed = ["strategy=ddp,fsdp,colossalai", "precision=32,bf16", "hardware.devices=2"]
    found = verdicts(cli("verify", "recipe=digits", *narrowed).expect(0))
    assert list(found.values()) == ["ok"] * 6


@pytest.mark.parametrize("plugin", ["ClipsTwiceAsHard", "DoublesTheGradient"])
def test_a_wrong_plugin_is_caught(cli, plugin):
    cli.write("faulty.py", FAULTY)
    cli.write("conf/strategy/faulty.yaml", f"_target_: faulty.{plugin}")
    result = cli("verify", "recipe=line", "strategy=ddp,faulty", "precision=32,bf16").expect(1)
    assert list(verdicts(result).values()) == ["ok", "ok", "MISS", "MISS"]


def test_nothing_to_try_is_a_refusal(cli):
    cli("verify", "strategy=colossalai_gemini", "precision=32").refused("Gemini keeps")
    cli("verify", "recipe.text=absent").refused("no such file")
