from datetime import timedelta

import torch
import torch.distributed as dist


def timeout_of_a_new_group(place):
    group = dist.new_group()
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    dist.destroy_process_group(group)
    return timeout, dist.distributed_c10d._get_default_timeout("nccl")


def test_an_engines_groups_leave_timing_out_to_the_watchdog(pools):
    assert pools.call(2, timeout_of_a_new_group) == [(timedelta(days=7),) * 2] * 2
