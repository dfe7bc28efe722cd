"""The suite runs over the cells that it finds, so a strategy that lost one would go unnoticed."""

import pytest
import torch

from launcher.base.errors import Refusal
from launcher.base.libraries import installed_version
from tests.support.cells import Cell, accepts, cells

MIXED = {"32", "16", "bf16"}
ALL = MIXED | {"16-true", "bf16-true"}
OFFLOADED = {"32", "16"}  # offload is tried in these two only
# For each shipped strategy and stage: its precisions without offload, and with it.
SUPPORTED = {
    ("single", None): (ALL, set()),
    ("ddp", None): (ALL, set()),
    ("hpu_parallel", None): (ALL, set()),
    ("fsdp", None): (ALL, OFFLOADED),
    ("deepspeed", 0): (ALL, set()),
    ("deepspeed", 1): (ALL, OFFLOADED),
    ("deepspeed", 2): (ALL, OFFLOADED),
    ("deepspeed", 3): (ALL, OFFLOADED),
    ("colossalai", 1): (MIXED, OFFLOADED),
    ("colossalai", 2): (MIXED, OFFLOADED),
    ("colossalai_gemini", None): ({"16", "bf16"}, {"16"}),
}


@pytest.mark.parametrize(("strategy", "stage"), SUPPORTED)
def test_shipped_strategy_has_exactly_its_supported_cells(strategy, stage):
    library = strategy.partition("_")[0]
    if library in ("deepspeed", "colossalai") and not installed_version(library):
        pytest.skip(f"{library} is not installed")
    if strategy == "fsdp" and torch.__version__ < "2.8":
        pytest.skip("this torch cannot run strategy=fsdp")
    found = [cell for cell in cells() if (cell.strategy, cell.stage) == (strategy, stage)]
    precisions = tuple({c.precision for c in found if c.offload == on} for on in (False, True))
    assert precisions == SUPPORTED[strategy, stage]
    assert {cell.is_on_gaudi for cell in found} == {strategy == "hpu_parallel"}
    assert {accepts(cell, 2) for cell in found} == {strategy != "single"}


def test_unexpected_refusal_fails_instead_of_dropping_the_cell():
    with pytest.raises(Refusal, match="bf16"):
        accepts(Cell("ddp", "8"))
