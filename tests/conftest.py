import os
import tempfile

import pytest
from hypothesis import settings

from tests.support.command import Commands
from tests.support.ranks import Pools, Trainer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["LAUNCHER_CACHE"] = cache.name
    os.environ["OMP_NUM_THREADS"] = "1"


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
