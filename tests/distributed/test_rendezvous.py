import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def timeout_of_a_new_group(place):
    group = dist.new_group()
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    dist.destroy_process_group(group)
    return timeout, dist.distributed_c10d._get_default_timeout("nccl")


def test_an_engines_groups_leave_timing_out_to_the_watchdog(pools):
    assert pools.call(2, timeout_of_a_new_group) == [(timedelta(days=7),) * 2] * 2


def policies_of_gloos_threads(place):
    threads = Path("/proc/self/task").iterdir()
    of_gloo = [thread for thread in threads if "gloo" in (thread / "comm").read_text()]
    return {os.sched_getscheduler(int(thread.name)) for thread in of_gloo}


def test_gloos_threads_do_not_preempt_the_rank(pools):
    assert pools.call(2, policies_of_gloos_threads) == [{os.SCHED_BATCH}] * 2
