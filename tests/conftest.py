import os
import signal
import tempfile

import pytest
import torch

from launcher.base.libraries import installed_version
from tests.support import gpus, selection
from tests.support.command import Commands
from tests.support.ranks import Pools, TrainingRuns


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="run every cell of the model zoo")
    parser.addoption("--matrix", action="store_true", help="run every test in all of its cells")
    parser.addoption("--draws", type=int, help="how many cases the tests of drawn runs have")
    parser.addoption("--quick", action="store_true", help="leave out SLURM and most of the matrix")


def pytest_generate_tests(metafunc):
    """A test that can train gets a case for each hardware, unless it has chosen its own."""
    test = metafunc.definition
    if mark := test.get_closest_marker("draws"):
        metafunc.parametrize("seed", range(metafunc.config.getoption("--draws") or mark.args[0]))
    has_chosen = any("hardware" in mark.args[0] for mark in test.iter_markers("parametrize"))
    if "hardware" not in metafunc.fixturenames or has_chosen or test.get_closest_marker("cpu_only"):
        return
    on_cpu = [] if test.get_closest_marker("gpu_only") else ["cpu"]
    metafunc.parametrize("hardware", [*on_cpu, pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with GPUs may have no network, and so lack the packages of some tests."""
    report = yield
    if report.failed and gpus.real() and "ModuleNotFoundError" in report.longreprtext:
        reason = report.longreprtext.rpartition("ModuleNotFoundError: ")[2]
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, reason)
    return report


def pytest_collection_modifyitems(config, items):
    selected = selection.select(config, items)
    config.hook.pytest_deselected(items=list(set(items).difference(selected)))
    items[:] = selected


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        mark = item.get_closest_marker("gpu_only")
        gpus.require(simulated=bool(mark and mark.kwargs.get("simulated")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        with gpus.refusing_races():
            return (yield)
    except Exception as error:
        if torch.__version__ < "2.8" and "strategy=fsdp needs torch>=2.8" in str(error):
            pytest.skip("it uses strategy=fsdp, which this torch cannot run")
        if torch.__version__ < "2.6" and "recipe.packing needs torch>=2.6" in str(error):
            pytest.skip("it uses recipe.packing, which this torch cannot run")
        raise


def pytest_configure(config):
    if installed_version("hypothesis"):
        from hypothesis import settings

        repeatable = {"derandomize": True, "deadline": None, "database": None}
        settings.register_profile("seeded", max_examples=60, **repeatable)
        settings.load_profile("seeded")
    # Under nohup or in a shell's background, every process of the tests would inherit "ignore".
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["LAUNCHER_CACHE"] = cache.name
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"
    if config.getoption("--quick"):
        os.environ["QUICK_TESTS"] = "1"  # for the fork server


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture
def hardware():
    """What `train` and `cli` run on. This value is for tests that are marked `cpu_only`."""
    return "cpu"


@pytest.fixture
def train(pools, tmp_path, hardware):
    """Train in processes that are already running."""
    return TrainingRuns(pools, tmp_path, hardware)


@pytest.fixture
def cli(tmp_path, hardware):
    """Run commands as a user would, in a folder of their own."""
    commands = Commands(tmp_path, hardware)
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
