"""The host runs ahead of the GPU: in a step that is not logged, it waits once, for the norm."""

import os
from collections import Counter

import pytest
from launcher.recipes.hf_causal_lm import CausalLM
from torch import nn

from tests.hazards import Hazard, using
from tests.hf import models
from tests.support import gpus
from tests.support.cells import engines, one_of_each, only_on_gpus

pytestmark = pytest.mark.gpu_only(simulated=True)

FIRST, LAST = 11, 13  # the first ten steps run the full checks, and so wait more
STEPS = [f"train.steps={LAST}", f"train.log_every={LAST}", "train.batch_size=4"]
STEPS += ["checkpoint.every_minutes=null"]  # on a busy machine, a save would fall into those steps
# The engines' own waits, which docs/reference/guarantees.md lists, by the module that they are in.
ZERO3_THROTTLE = ("deepspeed.runtime.zero.partitioned_param_coor", "deepspeed.runtime.zero.stage3")
OFFLOADING = ("deepspeed.", "colossalai.zero.", "torch.distributed.fsdp.")


class Logging:
    """Has the simulator log the waits from the start of step FIRST to that of step LAST."""

    def loss(self, model, batch):
        is_counted = model.training and FIRST <= self.step < LAST
        os.environ["SIMCUDA_WAITS"] = "1" * is_counted
        return super().loss(model, batch)


class Plain(Logging, Hazard):
    block = staticmethod(lambda: nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 6)))


class Weighted(Plain):
    def weight(self, batch):
        return len(batch[0])


class Tuning(Logging, CausalLM):
    pass


def waits_in_a_step(cell):
    """Waits per source line, on the rank that has most. The engine's own are left out."""
    own = OFFLOADING if cell.offload else ZERO3_THROTTLE
    waits = [wait for wait in gpus.reports("wait") if not "".join(wait.stack[:1]).startswith(own)]
    ((rank, _),) = Counter(wait.rank for wait in waits).most_common(1)
    lines = Counter(" < ".join(wait.stack[:3]) for wait in waits if wait.rank == rank)
    return {line: count / (LAST - FIRST) for line, count in lines.items()}


@pytest.mark.parametrize(
    ("recipe", "more"), [(Plain, []), (Weighted, ["train.ema=0.9"])], ids=["plain", "weight-ema"]
)
@only_on_gpus(ranks=[1, 2], keep=one_of_each("16"))
def test_host_waits_once_in_a_step(train, cell, ranks, recipe, more):
    train(*using(recipe), *STEPS, "train.micro_batch_size=1", *cell.overrides(), *more, ranks=ranks)
    assert sum((waits := waits_in_a_step(cell)).values()) == 1, waits


@pytest.mark.matrix(but=["colossalai2-bf16-x2-cuda-gpt2"])
@pytest.mark.parametrize(
    ("kind", "more"),
    [("llama", []), ("gpt2", ["recipe.packing=true"]), ("llama", ["recipe.lora.rank=2"])],
    ids=["llama", "gpt2-packed", "lora"],
)
@only_on_gpus(ranks=[2], keep=engines("bf16"))
def test_host_waits_once_in_a_step_of_fine_tuning(train, tmp_path, cell, ranks, kind, more):
    tuning = models.tuning(models.save(tmp_path / "model", kind, num_hidden_layers=1), *more)
    tuning += [f"recipe._target_={__name__}.Tuning", "train.micro_batch_size=1"]
    train(*tuning, *STEPS, *cell.overrides(), ranks=ranks)
    assert sum((waits := waits_in_a_step(cell)).values()) == 1, waits


@pytest.mark.matrix(but=["fsdp"])
@only_on_gpus(ranks=[2], keep=lambda cell: cell.offload and cell.precision == "16")
def test_offload_adds_only_the_engines_own_waits(train, cell, ranks):
    train(*using(Plain), *STEPS, "train.micro_batch_size=1", *cell.overrides(), ranks=ranks)
    assert sum((waits := waits_in_a_step(cell)).values()) == 1, waits
