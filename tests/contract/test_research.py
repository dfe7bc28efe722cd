"""Phases, experts, `gather`, weighted loss terms, EMA and Muon, against plain PyTorch."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from launcher.base.errors import Failure, Unsupported
from launcher.hardware import CPU
from launcher.optimizers import Muon
from tests import research
from tests.contract.test_resume import without_timing
from tests.research import DECAY, Counted, Coupled, Duel, Experts, Research, plain_research
from tests.support.cells import Cell, engines, one_of_each, over
from tests.support.plain import Setting
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

ADAMW, SGD = research.by_setting("adamw"), research.by_setting("sgd")
MUON = {"lr": 0.05, "weight_decay": 0.1}


def adamw_and_sgd(method, named):
    return SGD(method, named) if method == "judge" else ADAMW(method, named)


def muon(method, named):
    matrices = [p for name, p in named.items() if p.ndim > 1 and name.startswith("layers")]
    rest = [p for p in named.values() if all(p is not matrix for matrix in matrices)]
    return [Muon(matrices, **MUON), torch.optim.AdamW(rest, eps=1e-2, **MUON)]


def adafactor(method, named):
    return [torch.optim.Adafactor(named.values(), lr=0.05)]


JUDGED = "++optimizers.judge={_target_:torch.optim.SGD,lr:0.3,momentum:0.8,weight_decay:0.01}"
COMMON = [each for each in Setting().overrides() if not each.startswith("optimizer")]
OTHER = ["optimizer=custom", "optimizer._target_=torch.optim.Adafactor", "optimizer.lr=0.05"]
CASES = {
    "phases": (Duel, adamw_and_sgd, [*Setting("adamw").overrides(), JUDGED]),
    "experts": (Experts, ADAMW, Setting("adamw").overrides()),
    "gather": (Coupled, SGD, Setting().overrides()),
    "own_rows": (research.Centred, SGD, Setting().overrides()),
    "phase_counts": (research.CountedInPhases, SGD, Setting().overrides()),
    "counts": (Counted, SGD, Setting().overrides()),
    "muon": (
        Research,
        muon,
        [*COMMON, "optimizer=muon", "optimizer.eps=0.01"]
        + [f"optimizer.{key}={value}" for key, value in MUON.items()],
    ),
    "adafactor": (Research, adafactor, [*COMMON, *OTHER]),
}
NOT_ON_GEMINI = {
    "phases": "cannot run phases",
    "phase_counts": "cannot run phases",
    "experts": "(reaches|needs) .*(experts|dropped)",
}


def arguments(case, cell, ranks):
    recipe, _, overrides = CASES[case]
    # With 3 ranks, an epoch's last batch of 2 leaves one of them nothing.
    micro = f"train.micro_batch_size={'null' if ranks == 3 else 2}"
    target = [
        "recipe=line",
        f"recipe._target_=tests.research.{recipe.__name__}",
        "+recipe.poison=2",
    ]
    return [*target, *overrides, *cell.overrides(), micro, f"train.ema={DECAY}"]


def is_refused(train, case, cell, ranks):
    if cell.strategy != "colossalai_gemini" or case not in NOT_ON_GEMINI:
        return False
    with pytest.raises((Unsupported, Failure), match=NOT_ON_GEMINI[case]):
        train(*arguments(case, cell, ranks), ranks=ranks)
    return True


def assert_matches_plain(run, case, tolerance):
    recipe_class, optimizers, _ = CASES[case]
    expected, average = (
        plain_research(recipe_class, optimizers),
        load_file(run.path / "ema.safetensors"),
    )
    assert update_error(run.weights, expected.weights, expected.initial) < tolerance
    assert update_error(average, expected.average, expected.initial) < tolerance
    recipe = recipe_class()
    model, recipe.step = recipe.model(), 9
    for name, weights in (("eval_loss", run.weights), ("eval_ema_loss", average)):
        model.load_state_dict(weights)
        wanted = recipe.whole_loss("loss", model, recipe.eval_data().tensors).item()
        assert run.rows[-1][name] == pytest.approx(wanted, rel=tolerance)
    return expected


def train_and_compare(train, case, cell, ranks):
    if is_refused(train, case, cell, ranks):
        return
    run = train(*arguments(case, cell, ranks), ranks=ranks)
    expected = assert_matches_plain(run, case, cell.tolerance)
    *steps, _evaluation = run.rows
    for got, wanted in zip(steps, expected.rows, strict=True):
        for name, value in wanted.items():
            near = pytest.approx(value, rel=2 * cell.tolerance) if math.isfinite(value) else None
            assert got[name] == near, (name, got["step"])
    assert any("each pass twice" in each for each in run.record["notices"]) == (case == "own_rows")
    if case == "phases" and cell.is_fp16:  # only the phase that overflowed lowers its scale
        assert run.column("judge_loss_scale")[1:3] == [256, 128]
        assert set(run.column("fool_loss_scale")) == {256}


@pytest.mark.matrix(
    but=[
        "colossalai2*x2-cpu-phases",
        "deepspeed3*x3-cpu-experts",
        "fsdp*x2-cuda-gather",
        "deepspeed2*x2-cpu-muon",
        "gemini*x2-cpu-phases",
        "ddp*x3-cpu-experts",
    ]
)
@pytest.mark.parametrize("case", ["phases", "experts", "gather", "muon"])
@over(ranks=[2, 3], keep=one_of_each("32", "16"))
def test_update_matches_plain_pytorch(train, cell, ranks, case):
    train_and_compare(train, case, cell, ranks)


@pytest.mark.matrix(but=["colossalai2*cpu-experts", "deepspeed2*cpu-phases"])
@pytest.mark.parametrize("case", ["phases", "experts", "gather", "muon"])
@over(ranks=[1], keep=engines("16"))
def test_update_matches_plain_pytorch_on_one_rank_in_fp16(train, cell, ranks, case):
    train_and_compare(train, case, cell, ranks)


@pytest.mark.matrix(
    but=[
        "deepspeed2*cpu-counts",
        "fsdp*cpu-phase_counts",
        "ddp*cpu-own_rows",
        "deepspeed3*cpu-adafactor",
    ]
)
@pytest.mark.parametrize("case", ["counts", "phase_counts", "own_rows", "adafactor"])
@over(ranks=[2], keep=engines("32", "16"))
def test_update_matches_plain_pytorch_with_weighted_terms_gather_and_adafactor(
    train, cell, ranks, case
):
    train_and_compare(train, case, cell, ranks)


@pytest.mark.matrix(but=["deepspeed2*cpu-phases", "fsdp*cpu-muon"])
@pytest.mark.parametrize("case", ["phases", "experts", "muon"])
@over(ranks=[2], keep=lambda cell: cell.offload and cell.is_fp16 and cell.stage != 1)
def test_update_matches_plain_pytorch_with_offload(train, cell, ranks, case):
    train_and_compare(train, case, cell, ranks)


WAYS = {
    "phases": (Cell("colossalai", "16", 2), Cell("fsdp", "32")),
    "experts": (Cell("deepspeed", "16", 2), Cell("deepspeed", "32", 3)),
    "gather": (Cell("fsdp", "16"), Cell("colossalai", "32", 1)),
    "muon": (Cell("deepspeed", "16", 3), Cell("ddp", "32")),
    "adafactor": (Cell("ddp", "16"), Cell("fsdp", "32")),
}


@pytest.mark.matrix(but=["phases"])
@pytest.mark.parametrize("case", WAYS)
def test_resume_is_exact_and_works_under_another_strategy(train, case):
    cell, other = WAYS[case]
    same = [*arguments(case, cell, 2), "train.eval_every=3"]
    whole = train(*same, ranks=2)
    stopped = train(*same, ranks=2, stop_after=8)
    moved = train(*arguments(case, other, 3), f"checkpoint.load='{stopped.path}'", ranks=3)
    assert 3 < moved.record["first_step"] < 7
    assert_matches_plain(moved, case, cell.tolerance)
    resumed = train(*same, ranks=2, resume=stopped)
    assert_identical(resumed.weights, whole.weights)
    assert without_timing(resumed.rows) == without_timing(whole.rows)


@pytest.mark.matrix(but=["fsdp*cpu", "colossalai2*cpu"])
@over(ranks=[2], keep=lambda cell: engines("32", "16")(cell) and cell.strategy != "ddp")
def test_ema_and_muon_state_are_sharded(train, cell, ranks):
    run = train(*arguments("muon", cell, ranks), "train.steps=3", ranks=ranks)
    tensors = json.loads(next(run.path.glob("checkpoints/*/manifest.json")).read_text())["tensors"]
    for prefix, total in (("ema/", 90), ("optimizer/momentum_buffer/", 50)):
        pieces = [p for key in tensors if key.startswith(prefix) for p in tensors[key]["pieces"]]
        held = [
            sum(p["size"] for p in pieces if p["file"].startswith(f"rank-{r:05d}")) for r in (0, 1)
        ]
        assert sum(held) == total and max(held) <= 0.62 * total


@pytest.mark.matrix(but=["fsdp*cpu", "deepspeed3*cpu"])
@over(ranks=[2], keep=lambda cell: engines("32")(cell) and cell.strategy in ("fsdp", "deepspeed"))
def test_load_state_dict_works_in_after_step(train, cell, ranks):
    job = ["recipe=line", "recipe._target_=tests.research.Taught", *Setting().overrides()]
    expected = plain_research(research.Taught, SGD, poison=None)
    run = train(*job, *cell.overrides(), ranks=ranks)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for place, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.add_(self.noise(place, parameter), alpha=0.01)

    def noise(self, place, parameter):
        return torch.randn_like(parameter)


class SeededByPlace(Langevin):
    def noise(self, place, parameter):
        return torch.randn(parameter.shape, generator=torch.Generator().manual_seed(place)).to(
            parameter
        )


@pytest.mark.matrix(but=["Langevin"])
@pytest.mark.parametrize("kind", ["Langevin", "SeededByPlace"])
def test_stochastic_optimizer_gives_the_same_result_on_any_world_size(train, kind):
    job = ["recipe=line", "recipe._target_=tests.research.Research", *COMMON, "optimizer=custom"]
    job += [f"optimizer._target_={__name__}.{kind}", "optimizer.lr=0.1"]
    alone, initial = train(*job), Research().model().state_dict()
    for strategy in ("ddp", "fsdp"):
        run = train(*job, f"strategy={strategy}", "train.micro_batch_size=2", ranks=2)
        assert update_error(run.weights, alone.weights, initial) < Cell(strategy, "32").tolerance


class Traced(CPU):
    compile_backend = "aot_eager"  # it is the tracing that is tested, and generating code is slow


QUICKLY_COMPILED = [f"hardware._target_={__name__}.Traced"]


@pytest.mark.matrix
@over(ranks=[2], keep=lambda cell: engines("32")(cell) and cell.strategy == "ddp")
def test_compiled_loss_with_gather_matches_plain_pytorch(train, cell, ranks, hardware):
    quickly = QUICKLY_COMPILED if hardware == "cpu" else []
    run = train(*arguments("gather", cell, ranks), "train.compile=true", *quickly, ranks=ranks)
    assert_matches_plain(run, "gather", cell.tolerance)
