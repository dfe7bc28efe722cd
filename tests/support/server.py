"""A fork server with the slow imports done, so that a new process costs milliseconds."""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONF = ROOT / "tests" / "conf"
GAUDI = ROOT / "tests" / "gaudi_double"
RELEASED = ROOT / "tests" / "released"

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.support.preload"])
new_interpreters = multiprocessing.get_context("spawn")  # for ranks on GPUs

# With this set, `pytest -m gpu` goes through its tests on a CPU, as it would on one GPU.
REHEARSES_GPU = bool(os.environ.get("REHEARSE_GPU_TESTS"))


@contextmanager
def gaudi_double(wanted):
    """Only for a while: libraries that find Intel's bridge take the machine for a Gaudi."""
    if not wanted:
        yield
        return
    sys.path.append(str(GAUDI))
    try:
        yield
    finally:
        sys.path.remove(str(GAUDI))
        for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
            del sys.modules[name]
