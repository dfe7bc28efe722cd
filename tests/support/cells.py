"""The cells of the support table: each strategy, stage, precision and offload setting that runs.

They are found, not listed: a new YAML file in conf/strategy joins the contract suite by existing.
tests/contract/test_cells.py fails if a shipped strategy loses one.
"""

import itertools
import multiprocessing
from dataclasses import dataclass, replace
from functools import cache

import pytest

from launcher.base.errors import Refusal, Unsupported
from tests.support.plain import TOLERANCE
from tests.support.ranks import plan_for
from tests.support.server import ROOT

STRATEGIES = sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml"))
# The ways of holding weights that differ most.
ENGINES = ("ddp", "fsdp", "deepspeed2", "deepspeed3", "colossalai2", "colossalai_gemini")


@dataclass(frozen=True)
class Cell:
    strategy: str
    precision: str
    stage: int | None = None
    offload: bool = False
    is_on_gaudi: bool = False  # which is a double on the CPU; other cells take the test's hardware

    def overrides(self):
        chosen = [f"strategy={self.strategy}", f"precision={self.precision}"]
        chosen += ["hardware=gaudi_double"] * self.is_on_gaudi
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
        return f"{self.engine}{'-offload' * self.offload}-{self.precision}"


@cache
def accepts(cell, ranks=1):
    """False if the strategy declares the cell `Unsupported`, lacks the option, or is not installed.

    Any other refusal is a fault, and is raised.
    """
    if multiprocessing.parent_process():  # a rank imports a test's module only for its recipe
        return False
    try:
        layout = ["hardware=cpu", f"hardware.devices={ranks}"]
        plan = plan_for(*layout, *cell.overrides(), "optimizer=sgd")
    except Unsupported:
        return False
    except Refusal as error:
        if f"strategy.stage={cell.stage} is not valid" in str(error) or "pip install" in str(error):
            return False
        raise
    return not any("does not apply" in notice for notice in plan.notices)


@cache
def cells():
    found = []
    for strategy in STRATEGIES:
        for is_on_gaudi in (False, True):
            stages = [s for s in range(4) if accepts(Cell(strategy, "16", s, False, is_on_gaudi))]
            ways = [(precision, False) for precision in TOLERANCE] + [("32", True), ("16", True)]
            options = [
                Cell(strategy, precision, stage, offload, is_on_gaudi)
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


def over(ranks, keep=lambda cell: True, on_gpus=None):
    """Parametrise a test over `cell`, `ranks` and `hardware`.

    `keep` filters the cells. On GPUs, `on_gpus` takes its place if it is given.
    """
    chosen = [
        pytest.param(cell, count, hardware, id=f"{cell}-x{count}-{hardware}", marks=marks)
        for hardware, is_kept, marks in (
            ("cpu", keep, []),
            ("cuda", on_gpus or keep, [pytest.mark.gpu]),
        )
        for count in ranks
        for cell in filter(is_kept, cells())
        if accepts(cell, min(count, 2)) and not (cell.is_on_gaudi and hardware == "cuda")
    ]
    return pytest.mark.parametrize(("cell", "ranks", "hardware"), chosen)


def only_on_gpus(ranks, keep):
    return over(ranks, keep=lambda cell: False, on_gpus=keep)
