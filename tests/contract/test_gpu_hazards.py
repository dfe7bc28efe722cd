"""Models and recipes that are right on a CPU, and that a GPU's streams, threads and libraries
could make wrong.
"""

import os

import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

from launcher import after_step
from tests import hazards
from tests.contract.test_hazards import ARGUMENTS, SETTING, assert_matches_plain
from tests.hazards import Hazard, Net, using
from tests.recipes import randomise
from tests.support.cells import engines, only_on_gpus, over
from tests.support.plain import plain_run
from tests.support.results import update_error

pytestmark = pytest.mark.gpu_too

# Every parameter is gathered and reduced alone, as those of a large model are.
ALWAYS_RESHARD = (
    "strategy.config={zero_optimization:"
    "{stage3_param_persistence_threshold:0,reduce_bucket_size:8}}"
)


def large_model_overrides(cell):
    return [*ARGUMENTS, *cell.overrides(), *[ALWAYS_RESHARD] * (cell.engine == "deepspeed3")]


def is_zero3(cell):
    return cell.engine == "deepspeed3" and cell.precision == "32" and not cell.offload


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        self.rnn.flatten_parameters()  # as much code does, to silence a warning
        return self.rnn(x.view(-1, 2, 3))[0].flatten(1)


class LSTM(Hazard):
    block = staticmethod(lambda: Recurrent(nn.LSTM))


class GRU(Hazard):
    block = staticmethod(lambda: Recurrent(nn.GRU))


class Elman(Hazard):
    block = staticmethod(lambda: Recurrent(nn.RNN))


@pytest.mark.matrix(but=["fsdp*LSTM"])
@pytest.mark.parametrize("recipe", [LSTM, GRU, Elman])
@only_on_gpus(ranks=[2], keep=engines("32", "16"))
def test_recurrent_layers_match_plain_pytorch(train, cell, ranks, recipe):
    assert_matches_plain(
        train(*using(recipe), *large_model_overrides(cell), ranks=ranks), recipe, cell.tolerance
    )


class RecurrentFromMeta(LSTM):
    def model(self):
        with torch.device("meta"):
            return Net(self.block)

    def init_weights(self, module):
        super().init_weights(module)
        if isinstance(module, Net):
            module.gain.fill_(1)


@pytest.mark.matrix
@only_on_gpus(ranks=[2], keep=lambda cell: cell.engine == "fsdp" and engines("32")(cell))
def test_recurrent_layers_can_be_built_on_the_meta_device(train, cell, ranks):
    arguments = [*using(RecurrentFromMeta), *ARGUMENTS]
    initial = train(*arguments, "hardware=cpu", "optimizer.lr=0").weights
    expected = train(*arguments, "hardware=cpu").weights
    run = train(*arguments, *cell.overrides(), ranks=ranks)
    assert update_error(run.weights, expected, initial) < cell.tolerance


class Attending(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(3, 1, batch_first=True)

    def forward(self, x):
        tokens = x.view(-1, 2, 3)
        return super().forward(tokens, tokens, tokens)[0].flatten(1)


class WithAttention(Hazard):
    block = Attending


@pytest.mark.matrix
@only_on_gpus(ranks=[2], keep=lambda cell: cell.engine == "deepspeed3" and engines("16")(cell))
def test_multihead_attention_matches_plain_pytorch_under_zero3_in_fp16(train, cell, ranks):
    run = train(*using(WithAttention), *large_model_overrides(cell), ranks=ranks)
    assert_matches_plain(run, WithAttention, cell.tolerance)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)


class PenaltyOnLists(hazards.SlopePenalty):
    block = Listed


class Bypassing(nn.Linear):
    """Part of the loss depends on its weight, and not through what it returns."""

    def forward(self, x):
        self.side_loss = (x @ self.weight.T).square().mean()
        return super().forward(x)


class WithSideLoss(Hazard):
    block = staticmethod(lambda: Bypassing(6, 6))

    def loss(self, model, batch):
        loss = super().loss(model, batch)["loss"]
        return {"loss": loss + sum(block.side_loss for block in model.blocks)}


class Tapped(Hazard):
    """A layer's output reaches the loss only through a hook that the recipe has put on it."""

    def model(self):
        model = super().model()
        model.probe = randomise(nn.Linear(6, 6))
        model.probe.register_forward_hook(lambda module, _, out: setattr(module, "seen", out))
        return model

    def loss(self, model, batch):
        model.probe(model.first(batch[0]))
        return {"loss": super().loss(model, batch)["loss"] + model.probe.seen.square().mean()}


@pytest.mark.matrix(but=["cuda-SlopePenalty", "cpu-Tapped"])
@pytest.mark.parametrize(
    "recipe", [hazards.SlopePenalty, PenaltyOnLists, hazards.Viewed, WithSideLoss, Tapped]
)
@over(ranks=[2], keep=is_zero3)
def test_zero3_matches_plain_pytorch_when_every_weight_is_resharded(train, cell, ranks, recipe):
    assert_matches_plain(
        train(*using(recipe), *large_model_overrides(cell), ranks=ranks), recipe, cell.tolerance
    )


class Shrunk(Hazard):
    @after_step
    def shrink(self, model):
        model.blocks[0].weight.mul_(0.9)


@pytest.mark.matrix(but=["deepspeed3"])
@only_on_gpus(ranks=[2], keep=engines("32", "16"))
def test_all_gather_waits_for_after_step_writes(train, cell, ranks):
    arguments = [*using(Shrunk), *ARGUMENTS, "train.ema=0.5", "train.eval_every=2"]
    expected = train(*arguments, "hardware=cpu")
    run = train(*arguments, *large_model_overrides(cell), ranks=ranks)
    initial = plain_run(Hazard, SETTING).initial
    assert update_error(run.weights, expected.weights, initial) < cell.tolerance
    assert run.column("eval_loss") == pytest.approx(expected.column("eval_loss"), cell.tolerance)


class WithScalarParameter(Hazard):
    def model(self):
        model = super().model()
        model.gain = nn.Parameter(torch.tensor(0.7))
        return model


@pytest.mark.matrix(but=["fsdp"])
@only_on_gpus(ranks=[2], keep=lambda cell: cell.offload and cell.precision == "16")
def test_scalar_parameter_is_trained_under_offload(train, cell, ranks):
    run = train(*using(WithScalarParameter), *ARGUMENTS, *cell.overrides(), ranks=ranks)
    assert_matches_plain(run, WithScalarParameter, cell.tolerance)


class WithTorchMetric(Hazard):
    def model(self):
        torch.manual_seed(0)
        model = randomise(Net())
        model.error = MeanSquaredError()
        return model

    def loss(self, model, batch):
        outputs = model(batch[0])
        model.error.reset()
        model.error.update(outputs.detach().float(), batch[1])
        assert model.error.sum_squared_error.device == outputs.device == model.error.device
        return {"loss": (outputs - batch[1]).square().mean()}


@pytest.mark.matrix(but=["gemini"])
@only_on_gpus(ranks=[2], keep=engines("32", "16"))
def test_torchmetrics_state_moves_to_the_device(train, cell, ranks):
    run = train(*using(WithTorchMetric), *ARGUMENTS, *cell.overrides(), ranks=ranks)
    assert_matches_plain(run, WithTorchMetric, cell.tolerance)


class ReportingBackends(Hazard):
    def collate(self, samples):
        images = torch.ones(len(samples), 3, 2, 2).to(memory_format=torch.channels_last)
        return [*super().collate(samples), images]

    def loss(self, model, batch):
        return super().loss(model, batch) | {
            "channels_last": batch[-1].is_contiguous(memory_format=torch.channels_last),
            "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
            "hub_kernels": int(os.environ["USE_HUB_KERNELS"]),
        }


@pytest.mark.gpu_only
def test_batch_keeps_channels_last_and_cudnn_attention_and_hub_kernels_are_off(train):
    arguments = [*using(ReportingBackends), "train.steps=1"]
    (row, *_) = train(*arguments).rows
    assert (row["channels_last"], row["cudnn_attention"], row["hub_kernels"]) == (1, 0, 0)
    assert train(*arguments, "hardware.cudnn_attention=true").column("cudnn_attention") == [1]


def master_devices(strategy):
    return {shard.storage.device.type for shard in strategy.shards() if shard.size}


@pytest.mark.matrix(but=["fsdp"])
@only_on_gpus(ranks=[2], keep=lambda cell: cell.offload and cell.precision == "16")
def test_offload_keeps_the_master_weights_on_the_host(train, cell, ranks):
    run = train(*using(Hazard), *ARGUMENTS, *cell.overrides(), ranks=ranks, measure=master_devices)
    assert run.measured[0][-1] == {"cpu"}
