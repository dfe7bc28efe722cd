"""Which of the collected tests a session runs.

Every test that trains has a case for the CPU and one for GPUs, and many have one for each cell of
the support table. `make test` runs a spread of them, `--matrix` all, and `-m gpu` all for GPUs.
"""

import zlib
from collections import defaultdict

from tests.support import gpus
from tests.support.cells import ENGINES, Cell

# What `--quick` leaves out, besides GPUs and every test that trains under other cells than these.
SLOW = (
    *("clusters/", "commands/test_sweep", "verification/", "test_zoo", "test_docs", "test_floor"),
    *("test_install", "test_recipes", "test_compilation", "test_the_main_job", "test_hybrid"),
    *("test_a_checkpoint_resumes", "test_every_optimizer", "test_tuning", "wandb", "test_gaudi"),
    *("test_a_users_resolver", "new_interpreter", "data_axis"),
    *("test_search", "test_accidents", "test_doctor", "test_evaluate", "test_one_device"),
    *("test_released", "test_research", "in_compiled_code", "test_parts", "test_phases"),
    *("test_store.py", "test_hydra", "test_monitor", "test_witness", "test_sources", "mid_epoch"),
    *("test_optimizers.py", "test_scheduling", "test_rescue", "test_buffers", "test_looking"),
    *("hf/", "lightning/", "estimation/", "test_tensor_parallel", "test_fp8", "test_background"),
    *("test_sizing", "test_variants"),
)
EVERY_CELL = "test_update_matches_plain_pytorch_on_the_global_batch"
QUICK_CELLS = ("ddp-32-x2", "fsdp-bf16-x2", "deepspeed2-16-x2", "colossalai2-16-x2")
GPU_SAMPLE = 24  # of the tests without cells, `make test` also runs one in so many on GPUs


def select(config, items):
    if config.getoption("markexpr") == "gpu":
        return items
    if not config.getoption("--whole-zoo"):
        items = [item for item in items if not item.get_closest_marker("whole_zoo")]
    if config.getoption("--matrix"):
        return items
    items = [item for item in items if not _is_for_the_matrix(item)]
    if config.getoption("--quick"):
        return list(filter(_is_quick, items))
    spare = _spare_cells(items) | set(filter(_is_spare_on_gpus, items))
    return [item for item in items if item not in spare]


def _is_on_gpus(item):
    return item.get_closest_marker("gpu") is not None


def _is_for_the_matrix(item):
    """Whether it is marked so, and is none of the cases that the mark spares."""
    mark = item.get_closest_marker("matrix")
    return mark and not any(part in item.callspec.id for part in mark.kwargs.get("but", ()))


def _is_quick(item):
    if _is_on_gpus(item) or any(part in item.nodeid for part in SLOW):
        return False
    return "cell" not in item.fixturenames or any(cell in item.name for cell in QUICK_CELLS)


def _has_cells(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, Cell) for value in given)


def _hash(item):
    return zlib.crc32(item.nodeid.encode())


def _turn(item):
    """A fixed random order, in which a case for GPUs tends to come late: it takes twice as long."""
    return _hash(item) * (4 if _is_on_gpus(item) else 1)


def _is_spare_on_gpus(item):
    """The CPU has run the same test, which was not written with GPUs in mind."""
    if not _is_on_gpus(item) or _has_cells(item):
        return False
    is_meant = item.get_closest_marker("gpu_too") or item.get_closest_marker("gpu_only")
    return not is_meant and ("train" not in item.fixturenames or _hash(item) % GPU_SAMPLE > 0)


def _aspects_of(item):
    """What one case of a test shows. The test of the update is to have every cell on the CPU."""
    aspects, hardware = set(), item.callspec.params.get("hardware")
    for name, value in item.callspec.params.items():
        if not isinstance(value, Cell):
            aspects.add((name, repr(value)))
        elif item.originalname == EVERY_CELL and hardware == "cpu":
            aspects.add(value)
        else:
            engine = value.engine in ENGINES and value.engine
            aspects |= {engine, value.precision, ("offload", value.offload)}
    return aspects


def _spare_cells(items):
    """Those that can go, while each test keeps each of `ENGINES`, precision, size and case.

    About a fifth of the rest are on GPUs. Where those would be skipped, the CPU shows everything.
    """
    are_skipped = not gpus.real() and gpus.why_not_simulated() is not None
    matrices = defaultdict(dict)
    for item in items:
        if _has_cells(item) and "test_zoo" not in item.nodeid:
            matrices[item.function, are_skipped and _is_on_gpus(item)][item] = _aspects_of(item)
    spare = set()
    for matrix in matrices.values():
        left, unseen = sorted(matrix, key=_turn), set().union(*matrix.values())
        while unseen:
            left.remove(richest := max(left, key=lambda item: len(matrix[item] & unseen)))
            unseen -= matrix[richest]
        spare.update(left)
    return spare
