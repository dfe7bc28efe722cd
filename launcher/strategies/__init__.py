"""A strategy decides where tensors live and how they travel, and never what is computed.

FSDP, DeepSpeed and ColossalAI have their own modules, so that only a chosen engine is loaded.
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
