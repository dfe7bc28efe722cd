"""What a resume and `checkpoint.init_from` take from a checkpoint, and what they refuse."""

import pytest

from tests import recipes
from tests.checkpoints.test_store import LINE
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow


def test_resume_accepts_another_strategy_precision_and_world_size(cli):
    setting = Setting("adamw")
    stop = ["recipe=eventful", "+recipe.event=SIGTERM", "hardware.devices=2"]
    arguments = [*setting.overrides(), "train.micro_batch_size=2", "train.log_every=1"]
    run = cli.train("run", *stop, *arguments, "strategy=deepspeed", "strategy.stage=3", status=75)
    half = ["precision=16", "precision.initial_scale=256"]
    cli("resume", "run", "strategy=colossalai", *half, "hardware.devices=3").expect(0)
    record = run.record
    assert [record[key] for key in ("strategy", "precision", "world_size")] == [
        "colossalai",
        "16",
        3,
    ]
    whole = cli.train("whole", "recipe=eventful", *arguments)
    initial = plain_run(recipes.Tangle, setting).initial
    assert update_error(run.weights, whole.weights, initial) < 5e-3
    assert run.column("step") == whole.column("step")


@pytest.mark.matrix(but=["width", "seed"])
@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("+recipe.width=9", "0.weight has shape [8, 4] there and [9, 4] here"),
        ("optimizer=sgd", "the optimizer was AdamW, and is now SGD"),
        ("seed=1", "seed was 0"),
        ("train.steps=5", "past the run's end"),
    ],
)
def test_incompatible_resume_is_refused_and_leaves_the_run_unchanged(cli, change, phrase):
    run = cli.train("run", *LINE)
    before = run.rows
    cli("resume", "run", "train.steps=8", change).refused(phrase)
    assert (run.record["state"], run.rows) == ("completed", before)
    assert "error" not in cli("status", "run").expect(0).out
    cli("resume", "run", "train.steps=8").expect(0)


@pytest.mark.parametrize("path", ["", "checkpoints/step-000006", "model.safetensors"])
def test_init_from_loads_only_the_weights(train, path):
    first = train(*LINE, "recipe=tangle", ranks=2)
    start = f"checkpoint.init_from='{first.path / path}'"
    second = train(*LINE, "recipe=tangle", start, "optimizer=sgd", "optimizer.lr=0", "seed=1")
    matrices = {name: weight for name, weight in first.weights.items() if weight.ndim > 1}
    assert_identical({name: second.weights[name] for name in matrices}, matrices)
    assert second.rows[0]["step"] == 1
