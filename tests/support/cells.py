"""Every way of executing a run that the installed plugins accept.

They are found, not listed: a new YAML file in conf/strategy joins the contract suite by existing.
"""

import itertools
import multiprocessing
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from launcher.base.errors import Refusal
from tests.support.plain import TOLERANCE
from tests.support.ranks import plan_for
from tests.support.server import REHEARSES_GPU, ROOT

STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
# The ways of holding weights that differ most.
ENGINES = ("ddp", "fsdp", "deepspeed2", "deepspeed3", "colossalai2", "colossalai_gemini")


@dataclass(frozen=True)
class Cell:
    strategy: str
    precision: str
    stage: int | None = None
    offload: bool = False
    hardware: str = "cpu"

    def overrides(self):
        chosen = [f"{name}={getattr(self, name)}" for name in ("strategy", "precision", "hardware")]
        chosen += [] if self.stage is None else [f"strategy.stage={self.stage}"]
        chosen += ["strategy.offload=true"] * self.offload
        return chosen + ["precision.initial_scale=256"] * self.is_fp16

    @property
    def engine(self):
        return f"{self.strategy}{'' if self.stage is None else self.stage}"

    @property
    def is_fp16(self):
        return self.precision.startswith("16")

    @property
    def tolerance(self):
        return TOLERANCE[self.precision]

    def __str__(self):
        hardware = "" if self.hardware == "cpu" else f"-{self.hardware}"
        return f"{self.engine}{'-offload' * self.offload}-{self.precision}{hardware}"


@cache
def accepts(cell, ranks=1):
    if multiprocessing.parent_process():  # a rank imports a test's module only for its recipe
        return False
    try:
        plan = plan_for(*cell.overrides(), f"hardware.devices={ranks}", "optimizer=sgd")
    except Refusal:
        return False
    return not any("does not apply" in notice for notice in plan.notices)


@cache
def cells(hardware="cpu"):
    found = []
    for strategy in STRATEGIES:
        for kind in (hardware, "gaudi_double") if hardware == "cpu" else (hardware,):
            stages = [s for s in range(4) if accepts(Cell(strategy, "16", s, hardware=kind))]
            ways = [(precision, False) for precision in TOLERANCE] + [("32", True), ("16", True)]
            options = [
                Cell(strategy, precision, stage, offload, kind)
                for stage, (precision, offload) in itertools.product(stages or [None], ways)
            ]
            if taken := list(filter(accepts, options)):
                found += taken
                break
    return found


def one_of_each(*precisions):
    """A filter that keeps, for each strategy and stage, the first of `precisions` that it takes."""

    def keep(cell):
        first = next(filter(accepts, (replace(cell, precision=p) for p in precisions)), None)
        return cell == first and not cell.offload

    return keep


def engines(*precisions):
    """Like `one_of_each`, for `ENGINES`."""
    first = one_of_each(*precisions)
    return lambda cell: first(cell) and cell.engine in ENGINES


def _on_gpus(ranks, keep):
    gpus = 1 if REHEARSES_GPU else torch.cuda.device_count()
    found = cells("cpu" if REHEARSES_GPU else "cuda") if gpus else []
    kept = [cell for cell in found if keep(cell) and cell.hardware != "gaudi_double"]
    return [
        (cell, count, "-gpu" * REHEARSES_GPU) for count in ranks if count <= gpus for cell in kept
    ]


def over(ranks, keep=lambda cell: True, gpu=True):
    """Parametrise a test over `cell` and `ranks`: on the CPU, and on as many GPUs as there are.

    `gpu` may be False, or a filter that takes the place of `keep` there.
    """
    on_cpu = [(cell, count, "") for count in ranks for cell in cells() if keep(cell)]
    on_gpus = _on_gpus(ranks, keep if gpu is True else gpu) if gpu else []
    chosen = [
        pytest.param(cell, count, id=f"{cell}{suffix}-x{count}", marks=marks)
        for found, marks in ((on_cpu, []), (on_gpus, [pytest.mark.gpu]))
        for cell, count, suffix in found
        if accepts(cell, min(count, 2))
    ]
    return pytest.mark.parametrize(("cell", "ranks"), chosen)
