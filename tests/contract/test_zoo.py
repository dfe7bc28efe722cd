"""Third-party models train, evaluate, resume and export under every strategy."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from launcher import Refusal
from launcher.base.errors import Failure
from launcher.recipe import defines
from tests.hazards import using
from tests.support.cells import accepts, cells
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error
from tests.zoo import REFUSED, ZOO

pytestmark = pytest.mark.slow

SETTING = Setting(steps=5, batch_size=8)
CELLS = [cell for cell in cells() if cell.precision in ("32", "bf16") and not cell.offload]
WAYS = list(itertools.product(CELLS, [False, True]))


def cases():
    """Every twenty-third is sampled, on the CPU and on GPUs in turn. The rest are `whole_zoo`."""
    for number, (recipe, (cell, recomputes)) in enumerate(itertools.product(ZOO.values(), WAYS)):
        turn, place = divmod(number + number // len(WAYS), 23)
        kinds = ["cpu"] if cell.is_on_gaudi else ["cpu", "cuda"]
        for hardware in kinds:
            is_taken = place == 0 and hardware == kinds[turn % len(kinds)]
            marks = [pytest.mark.whole_zoo] * (not is_taken) + [pytest.mark.gpu] * (
                hardware != "cpu"
            )
            name = f"{recipe.__name__}-{cell}{'-recomputed' * recomputes}-{hardware}"
            yield pytest.param(recipe, cell, recomputes, hardware, id=name, marks=marks)


# Of the sample, `make test` runs each model and each of the main engines.
IN_MAKE_TEST = [
    *("Encoder-colossalai1", "Decoder-deepspeed3-32", "Vision-fsdp"),
    *("Experts-ddp", "UNet-deepspeed0", "Lora-deepspeed1", "Transformer", "Lstm-deepspeed2"),
]


@pytest.mark.presampled
@pytest.mark.matrix(but=IN_MAKE_TEST)
@pytest.mark.parametrize(("recipe", "cell", "recomputes", "hardware"), list(cases()))
def test_model_matches_plain_pytorch(train, recipe, cell, recomputes):
    arguments = [*using(recipe), *SETTING.overrides(), *cell.overrides()]
    arguments.append(f"train.activation_checkpointing={recomputes}")
    ranks = 2 if accepts(cell, 2) else 1
    if message := REFUSED.get(recipe, {}).get(cell.engine):
        with pytest.raises((Failure, Refusal), match=message):
            train(*arguments, ranks=ranks)
        return
    run = train(*arguments, ranks=ranks, resume=train(*arguments, ranks=ranks, stop_after=3))
    expected = plain_run(recipe, SETTING)
    assert run.record["first_step"] == 3
    assert [notice for notice in run.record["notices"] if "as generation does" not in notice] == []
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance
    assert_identical(load_file(run.path / "export.safetensors"), run.weights)

    recipe = recipe()
    model, batch = recipe.model().eval(), recipe.eval_data().tensors
    model.load_state_dict(run.weights)
    with torch.no_grad():
        wanted = recipe.loss(model, batch)
        wanted |= recipe.score(recipe.predict(model, batch)) if defines(recipe, "score") else {}
    for name, value in wanted.items():
        assert run.record["metrics"][f"eval_{name}"] == pytest.approx(
            value.item(), rel=cell.tolerance
        )
