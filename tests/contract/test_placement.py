"""Where tensors live: sharding, models that are built on the meta device, and compilation."""

import pytest
import torch

from launcher.base.errors import Unsupported
from tests import recipes
from tests.support.cells import one_of_each, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

# The part of the weights, and of the optimizer's state, that one of two ranks holds.
SHARES = {
    "fsdp": (0.5, 0.5),
    "deepspeed1": (1, 0.5),
    "deepspeed2": (1, 0.5),
    "deepspeed3": (0.5, 0.5),
    "colossalai1": (1, 0.5),
    "colossalai2": (1, 0.5),
    "colossalai_gemini": (0.5, 0.5),
}


def shares(cell):
    return SHARES.get(f"{cell.strategy}{cell.stage or ''}", (1, 1))


def elements_held(strategy):
    """Counted from the storage behind the model's own parameters, whatever the strategy says."""
    storages = {}
    for parameter in strategy.parameters.values():
        tensors = [getattr(parameter, "_local_tensor", parameter.data)]
        tensors += [parameter.ds_tensor] if hasattr(parameter, "ds_tensor") else []
        if chunks := getattr(strategy.module, "chunk_manager", None):
            tensors.append(chunks.get_chunk(parameter).payload)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes() // tensor.element_size()
    moments = sum(state["exp_avg"].numel() for state in strategy.optimizer.state.values())
    return sum(storages.values()), moments


@over(ranks=[2], keep=one_of_each("16"))
def test_rank_holds_its_share_of_weights_and_optimizer_state(train, cell, ranks):
    arguments = ["recipe=stack", "+recipe.width=512", "train.steps=2", *cell.overrides()]
    run = train(*arguments, ranks=ranks, measure=elements_held)
    total = run.record["parameters"]
    weights, state = shares(cell)
    held = [steps[-1] for steps in run.measured]
    assert sum(moments for _, moments in held) / ranks == pytest.approx(state * total, rel=0.01)
    for parameters, moments in held:
        assert weights * total * 0.99 <= parameters <= (weights + 0.15) * total
        assert moments <= (state + 0.15) * total


class Weighed(recipes.Stack):
    """Reports how many elements are gathered as the forward pass ends."""

    def loss(self, model, batch):
        means = super().loss(model, batch)
        whole = [p.data for p in model.parameters() if not hasattr(p, "_local_tensor")]
        sizes = {
            p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() // p.element_size()
            for p in whole
        }
        return {**means, "gathered": torch.tensor(float(sum(sizes.values())))}


def shards_weights(cell):
    return one_of_each("16")(cell) and shares(cell)[0] < 1


@pytest.mark.matrix(but=["-cpu"])
@over(ranks=[2], keep=shards_weights)
def test_forward_pass_does_not_keep_all_weights_gathered(train, cell, ranks):
    recipe = ["recipe=stack", f"recipe._target_={__name__}.Weighed", "+recipe.width=512"]
    run = train(*recipe, "train.steps=3", *cell.overrides(), ranks=ranks)
    assert max(run.column("gathered")) < 0.6 * run.record["parameters"]


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=one_of_each("32", "16"))
def test_meta_device_model_is_initialised_identically_under_every_strategy(train, cell, ranks):
    arguments = ["recipe=stack", "+recipe.meta=true", *Setting().overrides()]
    initial = train(*arguments, "optimizer.lr=0").weights
    assert_identical(
        train(*arguments, *cell.overrides(), "optimizer.lr=0", ranks=ranks).weights, initial
    )
    run = train(*arguments, *cell.overrides(), ranks=ranks)
    assert update_error(run.weights, train(*arguments).weights, initial) < cell.tolerance


@pytest.mark.matrix(but=["fsdp*cpu", "deepspeed3*cpu", "gemini*cpu"])
@pytest.mark.slow
@over(ranks=[2], keep=one_of_each("bf16"))
def test_compile_matches_plain_pytorch_or_is_refused(train, cell, ranks):
    arguments = ["recipe=line", *Setting(batch_size=4).overrides(), *cell.overrides()]
    arguments.append("recipe._target_=tests.recipes.Traced")
    arguments += ["hardware.lazy=false"] * cell.is_on_gaudi
    if (cell.strategy, cell.stage) in (("deepspeed", 3), ("colossalai_gemini", None)):
        with pytest.raises(Unsupported, match=r"cannot run train\.compile=true"):
            train(*arguments, "train.compile=true", ranks=ranks)
        return
    run = train(*arguments, "train.compile=true", ranks=ranks)
    expected = plain_run(recipes.Line, Setting(batch_size=4))
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance
    assert run.record["compute_dtype"] == "bfloat16"
    assert run.column("compiled") == [1] * 9
