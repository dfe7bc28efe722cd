"""Fork servers with the slow imports done, so that a new process costs milliseconds."""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from tests.support import gpus

ROOT = Path(__file__).parents[2]
CONF = ROOT / "tests" / "conf"
GAUDI = ROOT / "tests" / "gaudi_double"
RELEASED = ROOT / "tests" / "released"


def start_process(hardware, target, *arguments):
    """Call `target` in a new process that has this hardware.

    Engines choose their device as they are imported, so the CPU and the simulated GPUs have a
    server each. A real GPU cannot be used after a fork, and takes a new interpreter.
    """
    is_on_gpus = hardware == "cuda"
    context = multiprocessing.get_context("spawn" if is_on_gpus and gpus.real() else "forkserver")
    process = context.Process(target=target, args=arguments)
    connect = _server(is_on_gpus).connect_to_new_process
    with (
        patch.dict(os.environ, gpus.environment(hardware, os.environ)),
        patch.object(forkserver, "connect_to_new_process", connect),
    ):
        process.start()
    return process


@cache
def _server(is_on_gpus):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["tests.support.preload"])
    return server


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
