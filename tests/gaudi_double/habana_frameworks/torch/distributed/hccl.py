import torch.distributed as dist
from habana_frameworks import record


def _create(store, rank, size, timeout):
    record("hccl")
    return dist.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("hccl", _create, devices=["cpu"])


def initialize_distributed_hpu(world_size, rank, local_rank):
    record("initialize", arguments=[world_size, rank, local_rank])
