import os
import socket
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from launcher.distributed import addresses


def timeout_of_a_new_group(place):
    group = dist.new_group()
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    dist.destroy_process_group(group)
    return timeout, dist.distributed_c10d._get_default_timeout("nccl")


def test_new_process_groups_leave_timeouts_to_the_watchdog(pools):
    assert pools.call(2, timeout_of_a_new_group) == [(timedelta(days=7),) * 2] * 2


def policies_of_gloos_threads(place):
    threads = Path("/proc/self/task").iterdir()
    of_gloo = [thread for thread in threads if "gloo" in (thread / "comm").read_text()]
    return {os.sched_getscheduler(int(thread.name)) for thread in of_gloo}


def test_gloo_threads_use_the_batch_scheduling_policy(pools):
    assert pools.call(2, policies_of_gloos_threads) == [{os.SCHED_BATCH}] * 2


@pytest.mark.parametrize("setting", ["GLOO_SOCKET_IFNAME=ib0", "NCCL_SOCKET_IFNAME=ib"])
def test_rendezvous_is_on_the_network_that_was_chosen(monkeypatch, setting):
    held = {"eth0": "192.0.2.1", "ib0": "192.0.2.2"}
    interfaces = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in held.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(addresses, "_ours", iter)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv(*setting.split("="))
    assert addresses.reachable(list) == held["ib0"]
