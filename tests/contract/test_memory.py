"""Where weights are sharded, a rank holds only its shard, from start-up to export."""

import gc

import pytest
import torch
from launcher.recipes.hf_causal_lm import CausalLM
from torch import nn

from launcher.weights import from_files
from tests import recipes
from tests.hazards import using
from tests.hf import models
from tests.support.cells import Cell, engines, only_on_gpus
from tests.support.ranks import Pools, TrainingRuns

pytestmark = pytest.mark.gpu_only(simulated=True)

BLOCKS, WIDTH = 16, 256
# What a rank keeps between steps for each parameter of its share, and for each trainable one too:
# Adam's two moments, and under ZeRO a master weight and room for the gradient.
BYTES = {"fsdp": (4, 8), "deepspeed3": (4, 12), "colossalai_gemini": (2, 14)}


class Marks(list):
    """A plain list would be saved with the recipe's state, and come back on a resume."""


MARKS = Marks()  # of this rank: the stage that has just ended, the bytes held now, and its peak


def mark(stage):
    MARKS.append((stage, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()))
    torch.cuda.reset_peak_memory_stats()


def host_bytes():
    """The bytes of all tensors that Python can reach there."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.is_cpu)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def end_of_step(strategy):
    mark("step")
    MARKS.append(("host", host_bytes(), None))
    return MARKS


class Marking:
    """Marks the end of the start, and of what lies between two steps: an evaluation and a save."""

    def loss(self, model, batch):
        if model.training:
            mark("between steps" if MARKS else "start")
        return super().loss(model, batch)

    @from_files
    def export(self, model, folder):
        mark("export")


class FromMeta(Marking, recipes.Line):
    def model(self):
        MARKS.clear()
        with torch.device("meta"):
            blocks = [nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS)]
            return nn.Sequential(nn.Linear(4, WIDTH), *blocks, nn.Linear(WIDTH, 2))


class FromFiles(Marking, CausalLM):
    def model(self):
        MARKS.clear()
        return super().model()


@pytest.fixture
def train(tmp_path, hardware):
    """Each run gets new ranks, which hold nothing of an earlier one."""

    def train(*arguments, **options):
        try:
            return runs(*arguments, measure=end_of_step, **options)
        finally:
            runs.pools.close()

    runs = TrainingRuns(Pools(), tmp_path, hardware)
    return train


def shards_weights(cell):
    return engines("32", "bf16")(cell) and cell.engine in BYTES


def assert_holds_only_its_shard(run, cell, ranks, blocks, outside, trainable=1.0, activations=0):
    """`outside` is how many parameters are in no block, and `trainable` a fraction of all."""
    total = run.record["parameters"]
    of_all, of_trainable = BYTES[cell.engine]
    share = (of_all + trainable * of_trainable) * total / ranks
    block, outside = 4 * (total - outside) / blocks, 4 * outside
    buckets = block * (cell.engine == "deepspeed3")
    # A frozen weight's fp32 original is on the host, where the engine may have rounded it.
    originals = 4 * (1 - trainable) * total / ranks
    for steps in run.measured:
        for stage, held, peak in steps[-1]:
            if stage == "host":
                assert held <= 1.1 * originals + block
                continue
            if stage in ("step", "export"):  # the other stages end in a pass, which has prefetched
                assert held <= 1.1 * share + outside + buckets, stage
            assert stage != "step" or held >= 0.95 * share
            passing = (4 * trainable * total / ranks + activations) * (stage == "step")
            assert peak <= 1.1 * share + 2 * outside + buckets + 4 * block + passing, stage


@pytest.mark.matrix(but=["4"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_fsdp_rank_holds_only_its_shard_of_a_meta_device_model(train, ranks):
    assert_sharded_from_start_to_export(train, Cell("fsdp", "32"), ranks)


@pytest.mark.matrix(but=["x2"])
@only_on_gpus(ranks=[2, 4, 8], keep=lambda cell: shards_weights(cell) and cell.engine != "fsdp")
def test_zero3_and_gemini_ranks_hold_only_their_shard_of_a_meta_device_model(train, cell, ranks):
    assert_sharded_from_start_to_export(train, cell, ranks)


def assert_sharded_from_start_to_export(train, cell, ranks):
    arguments = [*using(FromMeta), *cell.overrides(), "train.steps=2", f"train.batch_size={ranks}"]
    arguments += ["train.eval_every=1", "checkpoint.every=1", "checkpoint.background=false"]
    stopped = train(*arguments, ranks=ranks, stop_after=1)
    assert_holds_only_its_shard(stopped, cell, ranks, BLOCKS, outside=7 * WIDTH)
    resumed = train(*arguments, ranks=ranks, resume=stopped)
    assert_holds_only_its_shard(resumed, cell, ranks, BLOCKS, outside=7 * WIDTH)
    stages = [stage for stage, *_ in resumed.measured[0][-1]]
    assert stages == ["start", "step", "host", "export"]


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [False, True])
@only_on_gpus(ranks=[4], keep=shards_weights)
def test_rank_holds_only_its_shard_of_a_pretrained_model(train, tmp_path, cell, ranks, lora):
    folder = models.save(tmp_path / "model", hidden_size=192, num_hidden_layers=12)
    arguments = [*models.tuning(folder, *cell.overrides()), "optimizer=adamw", "optimizer.lr=1e-4"]
    arguments += [f"recipe._target_={__name__}.FromFiles", *["recipe.lora.rank=1"] * lora]
    arguments += ["train.steps=1", "train.batch_size=4", "train.activation_checkpointing=true"]
    arguments += ["checkpoint.background=false"]
    run = train(*arguments, ranks=ranks)
    adapters = 12 * (4 * 2 * 192 + 3 * (192 + 24))  # of rank 1, on a block's seven matrices
    trainable = adapters / run.record["parameters"] if lora else 1
    assert_holds_only_its_shard(
        run, cell, ranks, 12, 2 * 192 * len(models.tokenizer()), trainable, 2e6
    )
