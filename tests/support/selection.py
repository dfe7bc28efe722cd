"""Which of the collected tests a session runs. The markers are described in pyproject.toml.

Every test that trains has a case for the CPU and one for GPUs, and many have one for each cell of
the support table. `make test` runs a sample of them, `--matrix` all, and `-m gpu` all for GPUs.
The sample depends on a test's markers and parameters, never on its name or its file.
"""

import zlib
from collections import defaultdict
from fnmatch import fnmatchcase

from tests.support import gpus
from tests.support.cells import ENGINES, Cell

# `--quick` runs a test that has cells only in these, on two ranks.
QUICK_CELLS = (
    Cell("ddp", "32"),
    Cell("fsdp", "bf16"),
    Cell("deepspeed", "16", stage=2),
    Cell("colossalai", "16", stage=2),
)


def select(config, items):
    if config.getoption("markexpr") == "gpu":
        return items
    if not config.getoption("--whole-zoo"):
        items = [item for item in items if not _has(item, "whole_zoo")]
    if config.getoption("--matrix") or config.getoption("--whole-zoo"):
        return items
    if config.getoption("--quick"):
        return list(filter(_is_quick, items))
    items = [item for item in items if not (_is_matrix_only(item) or _repeats_cpu_case(item))]
    redundant = _redundant_cells(items)
    return [item for item in items if item not in redundant]


def _has(item, marker):
    return item.get_closest_marker(marker) is not None


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _has_cells(item):
    return any(isinstance(value, Cell) for value in _parameters(item).values())


def _is_matrix_only(item):
    """Whether it is marked `matrix`, and no part of its id matches a pattern in `but`."""
    if not (mark := item.get_closest_marker("matrix")):
        return False
    return not any(fnmatchcase(item.callspec.id, f"*{p}*") for p in mark.kwargs.get("but", ()))


def _is_quick(item):
    if _has(item, "gpu") or _has(item, "slow"):
        return False
    if "cell" not in (given := _parameters(item)):
        return not _is_matrix_only(item)
    return given["cell"] in QUICK_CELLS and given.get("ranks") == 2


def _repeats_cpu_case(item):
    """Whether it is the GPU case of a test without cells that is not about GPUs."""
    is_about_gpus = _has(item, "gpu_too") or _has(item, "gpu_only")
    return _has(item, "gpu") and not _has_cells(item) and not is_about_gpus


def _rank_in_draw(item):
    """A fixed random order, in which a case for GPUs tends to come late: it takes twice as long."""
    return zlib.crc32(item.callspec.id.encode()) * (4 if _has(item, "gpu") else 1)


def _covered_by(item):
    """The parameter values that this case covers. A cell counts as its engine and its settings."""
    covered = set()
    for name, value in _parameters(item).items():
        if not isinstance(value, Cell):
            covered.add((name, repr(value)))
            continue
        engine = value.engine if value.engine in ENGINES else "another engine"
        covered |= {engine, value.precision, ("offload", value.offload)}
        if _has(item, "every_engine"):
            covered |= _engine_coverage(value, _parameters(item)["ranks"], _has(item, "gpu"))
    return covered


def _engine_coverage(cell, ranks, is_on_gpus):
    """What `every_engine` adds. An engine counts only on several ranks, where it communicates."""
    if ranks == 1 and cell.strategy != "single":
        return set()
    if is_on_gpus:
        return {("gpu", cell.engine)} if cell.engine in ENGINES and ranks == 2 else set()
    covered = {("cpu", cell.engine), ("cpu", cell.precision)}
    if cell.engine in ENGINES and not cell.precision.endswith("-true"):
        covered |= {(cell.strategy, cell.precision), (cell.strategy, cell.offload)}
    return covered


def _redundant_cells(items):
    """The cases that can go while each test still covers all its values: a greedy set cover.

    Where the cases for GPUs would be skipped, those for the CPU have to cover everything.
    """
    are_skipped = not gpus.real() and gpus.why_not_simulated() is not None
    matrices = defaultdict(dict)
    for item in items:
        if _has_cells(item) and not _has(item, "presampled"):
            matrices[item.function, are_skipped and _has(item, "gpu")][item] = _covered_by(item)
    redundant = set()
    for matrix in matrices.values():
        left, uncovered = sorted(matrix, key=_rank_in_draw), set().union(*matrix.values())
        while uncovered:
            left.remove(best := max(left, key=lambda item: len(matrix[item] & uncovered)))
            uncovered -= matrix[best]
        redundant.update(left)
    return redundant
