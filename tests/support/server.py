"""A fork server with the slow imports done, so that a new process costs milliseconds."""

import multiprocessing
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONF = ROOT / "tests" / "conf"
GAUDI = ROOT / "tests" / "gaudi_double"

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.support.preload"])


def use_gaudi_double():
    if str(GAUDI) not in sys.path:
        sys.path.append(str(GAUDI))
