"""The simulator finds what it is meant to find, and says why where it cannot be built."""

import os

import pytest
import torch

from tests.simcuda import build
from tests.support import gpus

simulated = pytest.mark.gpu_only(simulated=True)


def two_streams(place, waits):
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.mul_(2)
    torch.cuda.synchronize()


def reused_memory(place, records):
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    if records:
        tensor.record_stream(side)
    del tensor
    torch.ones(4, device="cuda")
    torch.cuda.synchronize()


def pending_collective(place, waits):
    work = torch.distributed.all_reduce(tensor := torch.ones(4, device="cuda"), async_op=True)
    if waits:
        work.wait()
    tensor.sum()
    torch.cuda.synchronize()


@simulated
@pytest.mark.parametrize("program", [two_streams, reused_memory, pending_collective])
def test_stream_race_fails_a_test_and_synchronised_code_does_not(pools, hardware, program):
    with gpus.refusing_races():
        pools.call(2, program, True, hardware=hardware)
    with pytest.raises(pytest.fail.Exception, match=program.__name__), gpus.refusing_races():
        pools.call(2, program, False, hardware=hardware)
    gpus.forget_reports()


def reading(place):
    os.environ["SIMCUDA_WAITS"] = "1"
    tensor = torch.ones(4, device="cuda") * 2
    copy = torch.zeros(4, pin_memory=True).copy_(tensor, non_blocking=True)
    early = copy.tolist()
    tensor.sum().item()
    tensor.nonzero()
    del os.environ["SIMCUDA_WAITS"]
    return early, copy.tolist()


@simulated
def test_host_waits_are_logged_and_an_async_copy_arrives_only_after_one(pools, hardware):
    ((early, late),) = pools.call(1, reading, hardware=hardware)
    assert early != late == [2] * 4
    assert [wait.stack[0].split()[-1] for wait in gpus.reports("wait")] == ["reading"] * 2


def mixing(place):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match=r"(?i)backend"):
        torch.distributed.all_reduce(torch.ones(2))
    before = torch.cuda.memory_allocated()
    tensor = torch.empty(1000, device="cuda")
    return torch.cuda.memory_allocated() - before, bool(tensor.isnan().all())


@simulated
def test_devices_do_not_mix_and_new_memory_is_counted_and_poisoned(pools, hardware):
    assert pools.call(2, mixing, hardware=hardware) == [(4000, True)] * 2


@simulated
def test_without_a_compiler_the_reason_is_given(hardware, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(build, "BUILT", tmp_path)
    with pytest.raises(build.Unavailable, match="no-such-compiler is not installed"):
        build.library.__wrapped__()


def test_tests_without_gpus_are_skipped_unless_those_are_required(monkeypatch):
    monkeypatch.setattr(gpus, "real", lambda: 0)
    monkeypatch.setattr(gpus, "why_not_simulated", lambda: "no compiler")
    monkeypatch.delenv("REQUIRE_GPUS", raising=False)
    with pytest.raises(pytest.skip.Exception, match="no compiler"):
        gpus.require(simulated=False)
    monkeypatch.setenv("REQUIRE_GPUS", "1")
    with pytest.raises(AssertionError, match="no compiler"):
        gpus.require(simulated=False)
