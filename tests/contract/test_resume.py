"""A run can stop at any step, and resume under any strategy and world size."""

import pytest

from tests import recipes
from tests.support.cells import accepts, cells, one_of_each, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

EACH = list(filter(one_of_each("32", "16"), cells()))


def without_timing(rows):
    timing = ("samples_per_s", "items_per_s", "data_wait", "peak_memory", "tflops", "mfu")
    return [{name: row[name] for name in row if name not in timing} for row in rows]


def assert_resumes_exactly(train, arguments, ranks):
    whole = train(*arguments, ranks=ranks)
    stopped = train(*arguments, ranks=ranks, stop_after=6)
    assert (stopped.record["state"], stopped.checkpoints) == ("stopped", ["step-000006"])
    resumed = train(*arguments, ranks=ranks, resume=stopped)
    assert resumed.record["first_step"] == 6
    assert_identical(resumed.weights, whole.weights)
    assert without_timing(resumed.rows) == without_timing(whole.rows)
    return resumed


@pytest.mark.matrix(
    but=["ddp*x2-cpu", "fsdp*x1-cuda", "deepspeed3*x1-cpu", "colossalai2*x2-cpu", "gemini*x1-cpu"]
)
@pytest.mark.slow
@over(ranks=[1, 2, 3], keep=one_of_each("16"))
def test_resume_in_mid_epoch_is_bit_identical(train, cell, ranks):
    arguments = [
        *("recipe=stochastic", "+recipe.poison=2", "+recipe.poisoned=null"),
        *Setting("adamw", steps=10, micro_batch_size=2).overrides(),
        *cell.overrides(),
        *("train.shuffle=true", "precision.growth_interval=6", f"train.workers={2 * (ranks == 2)}"),
    ]
    resumed = assert_resumes_exactly(train, arguments, ranks)
    assert resumed.column("loss_scale") == [256] * 2 + [128] * 6 + [256] * 2


@pytest.mark.matrix(but=["deepspeed2-offload*cpu", "fsdp-bf16-true*cpu", "colossalai2-offload*cpu"])
@over(
    ranks=[2],
    keep=lambda cell: cell.precision == "bf16-true" or (cell.offload and cell.is_fp16),
)
def test_resume_is_bit_identical_with_half_weights_offload_and_buffers(train, cell, ranks):
    arguments = ["recipe=normed", *Setting(batch_size=8).overrides(), *cell.overrides()]
    assert_resumes_exactly(train, arguments, ranks)


def test_stream_resumes_where_it_stopped(train):
    assert_resumes_exactly(train, ["recipe=streamed", *Setting().overrides()], ranks=2)


def test_torch_scheduler_resumes(train):
    schedule = ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "scheduler.gamma=0.5"]
    arguments = ["recipe=line", "train.steps=9", "scheduler=custom", *schedule]
    resumed = assert_resumes_exactly(train, arguments, ranks=1)
    assert resumed.column("lr") == pytest.approx([1e-3 / 2**step for step in range(9)])


@pytest.mark.matrix(but=["cpu-colossalai2*adamw"])
@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("writer", EACH, ids=str)
def test_checkpoint_resumes_under_every_strategy(train, writer, optimizer):
    setting = Setting(optimizer)
    common = ["recipe=tangle", "+recipe.poison=2", *setting.overrides()]
    expected = plain_run(recipes.Tangle, setting, poison=2)
    ranks = 2 if accepts(writer, 2) else 1
    first = train(*common, *writer.overrides(), ranks=ranks, stop_after=5)
    # Each pair of strategies meets once, and each strategy sees both optimizers and both sizes.
    turn = EACH.index(writer) + (optimizer == "sgd")
    for number, reader in enumerate(EACH[turn % 2 :: 2], turn // 2):
        ranks = (1, 3)[number % 2] if accepts(reader, 2) else 1
        run = train(*common, *reader.overrides(), f"checkpoint.load='{first.path}'", ranks=ranks)
        assert run.column("grad_norm") and run.rows[0]["step"] == 6
        error = update_error(run.weights, expected.weights, expected.initial)
        assert error < max(writer.tolerance, reader.tolerance), f"{reader} on {ranks}"
        assert (run.weights["frozen.weight"] == expected.weights["frozen.weight"]).all()


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_elementwise_optimizer_state_moves_between_engines(train, name):
    common = ["recipe=tangle", "train.batch_size=7", "train.steps=10", "optimizer=custom"]
    common += [f"optimizer._target_=torch.optim.{name}", "optimizer.lr=0.01"]
    common += ["optimizer.eps=0.01"] * (name not in ("ASGD", "Rprop"))
    whole, run = train(*common), None
    for cell in (cell for cell in EACH if cell.precision == "32" and accepts(cell, 2)):
        run = train(*common, *cell.overrides(), ranks=2, resume=run, stop_after=1)
    run = train(*common, resume=run)
    initial = plain_run(recipes.Tangle, Setting()).initial
    assert update_error(run.weights, whole.weights, initial) < 1e-5
