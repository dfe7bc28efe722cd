"""Data order and randomness depend only on the seed and the step."""

import pytest

from launcher.base.errors import Failure
from tests import recipes
from tests.support.cells import one_of_each, over
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error

RANDOM = ["recipe=stochastic", *Setting(micro_batch_size=2).overrides(), "train.shuffle=true"]
INITIAL = plain_run(recipes.Tangle, Setting()).initial


# On a GPU, dropout's masks depend on the dtype.
@pytest.mark.matrix(but=["fsdp*x2-cuda"])
@over(ranks=[2, 3], keep=one_of_each("32", "16"), on_gpus=one_of_each("32"))
def test_shuffling_augmentation_and_dropout_match_a_single_process(train, cell, ranks):
    alone = train(*RANDOM, "strategy=single")
    run = train(*RANDOM, *cell.overrides(), f"train.workers={ranks - 2}", ranks=ranks)
    assert update_error(run.weights, alone.weights, INITIAL) < cell.tolerance


def test_result_depends_on_the_seed_and_not_on_loader_workers(train):
    first, other_seed = train(*RANDOM), train(*RANDOM, "seed=1")
    assert train(*RANDOM, "train.workers=3").column("loss") == first.column("loss")
    assert update_error(other_seed.weights, first.weights, INITIAL) > 0.1


@pytest.mark.matrix(but=["ddp*cpu", "deepspeed3*cpu"])
@over(ranks=[3], keep=one_of_each("32", "16"))
def test_stream_is_split_without_duplicates(train, cell, ranks):
    run = train("recipe=streamed", *Setting().overrides(), *cell.overrides(), ranks=ranks)
    expected = plain_run(recipes.Line, Setting(), size=23)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance


@pytest.mark.parametrize("recipe", ["streamed", "tangle"])
def test_train_epochs_sets_the_number_of_steps(train, recipe):
    run = train(f"recipe={recipe}", "train.epochs=3", "train.batch_size=7", ranks=2)
    assert run.record["step"] == 3 * 4


def test_stream_that_differs_between_ranks_fails_instead_of_hanging(train):
    with pytest.raises(Failure, match="ended on some ranks"):
        train("recipe=streamed", "+recipe.uneven=true", *Setting().overrides(), ranks=2)
