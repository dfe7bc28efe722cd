import os
import tempfile
import zlib
from collections import defaultdict

import pytest
import torch

from tests.support.cells import ENGINES, Cell
from tests.support.command import Commands
from tests.support.ranks import Pools, Trainer

# What `--quick` leaves out, besides every test that trains under another engine than these.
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
EVERY_CELL = "test_the_update_is_that_of_the_whole_batch"
QUICK_CELLS = ("ddp-32-x2", "fsdp-bf16-x2", "deepspeed2-16-x2", "colossalai2-16-x2")


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="run every cell of the model zoo")
    parser.addoption("--matrix", action="store_true", help="run every test in all of its cells")
    parser.addoption("--quick", action="store_true", help="leave out SLURM and most of the matrix")


def pytest_ignore_collect(collection_path, config):
    """The GPU tests are all in contract/. Others import packages that a GPU machine may lack."""
    is_elsewhere = (
        collection_path.name.startswith("test_") and collection_path.parent.name != "contract"
    )
    return (config.getoption("markexpr") == "gpu" and is_elsewhere) or None


def is_for_the_matrix(item):
    """Whether it is marked so, and is none of the cases that the mark spares. GPUs get them all."""
    mark = item.get_closest_marker("matrix")
    if not mark or item.get_closest_marker("gpu"):
        return False
    return not any(part in item.callspec.id for part in mark.kwargs.get("but", ()))


def aspects_of(item):
    """What a test of a cell shows. The test of the update itself is to have every cell."""
    aspects = set()
    for name, value in item.callspec.params.items():
        if not isinstance(value, Cell) or item.originalname == EVERY_CELL:
            aspects.add((name, repr(value)))
        else:
            aspects |= {
                value.engine in ENGINES and value.engine,
                value.precision,
                ("offload", value.offload),
            }
    return aspects


def spare_cells(items):
    """Those that can go, while each test keeps each of `ENGINES`, precision, size and case."""
    matrices = defaultdict(dict)
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_exempt = item.get_closest_marker("gpu") or "test_zoo" in item.nodeid
        is_exempt = is_exempt or is_for_the_matrix(item)
        if any(isinstance(value, Cell) for value in given) and not is_exempt:
            matrices[item.function][item] = aspects_of(item)
    spare = set()
    for matrix in matrices.values():
        left = sorted(matrix, key=lambda item: zlib.crc32(item.nodeid.encode()))
        unseen = set().union(*matrix.values())
        while unseen:
            left.remove(richest := max(left, key=lambda item: len(matrix[item] & unseen)))
            unseen -= matrix[richest]
        spare.update(left)
    return spare


def pytest_collection_modifyitems(config, items):
    is_spread = not (config.getoption("--matrix") or config.getoption("--quick"))
    spare = spare_cells(items) if is_spread else set()

    def is_quick(item):
        is_in_matrix = "cell" in item.fixturenames
        is_slow = any(part in item.nodeid for part in SLOW)
        return not is_slow and (not is_in_matrix or any(c in item.name for c in QUICK_CELLS))

    def is_wanted(item):
        if item.get_closest_marker("whole_zoo"):
            return config.getoption("--whole-zoo")
        if is_for_the_matrix(item):
            return config.getoption("--matrix")
        return is_quick(item) if config.getoption("--quick") else item not in spare

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":
        from hypothesis import settings

        repeatable = {"derandomize": True, "deadline": None, "database": None}
        settings.register_profile("seeded", max_examples=60, **repeatable)
        settings.load_profile("seeded")
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["LAUNCHER_CACHE"] = cache.name
    os.environ["OMP_NUM_THREADS"] = "1"
    if config.getoption("--quick"):
        os.environ["QUICK_TESTS"] = "1"  # for the fork server


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture
def train(pools, tmp_path):
    """Train in processes that are already running."""
    return Trainer(pools, tmp_path)


@pytest.fixture
def cli(tmp_path):
    """Run commands as a user would, in a folder of their own."""
    commands = Commands(tmp_path)
    yield commands
    commands.close()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A tiny GPT-2 with a byte-level tokenizer."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("hf")
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder
