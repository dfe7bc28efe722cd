"""The GPUs that the tests train on: this machine's own if it has any, or else simulated ones."""

import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from launcher.hardware import CUDA
from tests.simcuda import build, log


@cache
def real():
    """How many GPUs this machine has."""
    return torch.cuda.device_count()


@cache
def why_not_simulated():
    if real():
        return "this machine has real GPUs, and the test needs the simulator's counts."
    try:
        build.library()
    except build.Unavailable as error:
        return str(error)
    return None


def require(simulated):
    """Skip a test for want of GPUs, or of `simulated` ones. With REQUIRE_GPUS set, fail it."""
    if (simulated or not real()) and (reason := why_not_simulated()):
        assert real() or not os.environ.get("REQUIRE_GPUS"), reason
        pytest.skip(reason)


def require_count(ranks):
    if 0 < real() < ranks:
        pytest.skip(f"the test needs {ranks} GPUs, and this machine has {real()}.")


def environment(hardware, variables):
    """These variables, with those by which a new process finds that hardware and no other."""
    if hardware != "cuda":
        return {**variables, "CUDA_VISIBLE_DEVICES": ""}
    if real():
        return dict(variables)
    return build.environment(variables) | {"SIMCUDA_LOG": _log_folder().name}


@contextmanager
def presumed():
    """Lets this process plan a job for GPUs that only its ranks will see."""
    with patch.object(CUDA, "check_machine"), patch.object(CUDA, "count", return_value=None):
        yield


@cache
def _log_folder():
    return tempfile.TemporaryDirectory()


def reports(kind):
    """The races or the waits that the simulator has logged in this test so far."""
    return log.read(Path(_log_folder().name), kind)


def forget_reports():
    for path in Path(_log_folder().name).iterdir():
        path.unlink()


@contextmanager
def refusing_races():
    """Fail a test in which streams have raced, even if its numbers came out right."""
    forget_reports()
    yield
    distinct = {tuple(race.stack[:4]): race for race in reports("race")}
    if distinct:
        pytest.fail("\n\n".join(map(str, list(distinct.values())[:3])), pytrace=False)
