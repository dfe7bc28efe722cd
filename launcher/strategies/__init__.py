"""Strategies: where weights, gradients and optimizer state live, and how ranks exchange them.

A strategy never changes what is computed. Each rank has one, which `ModelRunner` calls for every
pass and update. base.py says how to add one. FSDP, DeepSpeed and ColossalAI are in subpackages, so
that only the chosen engine is imported.
"""

from launcher.distributed.shard import Shard
from launcher.strategies.base import Clip, Setup, Strategy
from launcher.strategies.capabilities import Capabilities
from launcher.strategies.ddp import DDP
from launcher.strategies.hpu_parallel import HPUParallel
from launcher.strategies.single import SingleDevice

__all__ = [
    "DDP",
    "Capabilities",
    "Clip",
    "HPUParallel",
    "Setup",
    "Shard",
    "SingleDevice",
    "Strategy",
]
