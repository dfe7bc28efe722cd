"""FSDP2: weights, gradients and optimizer state are all sharded, block by block."""

from launcher.strategies.fsdp.precision import FSDPPrecision
from launcher.strategies.fsdp.strategy import FSDP

__all__ = ["FSDP", "FSDPPrecision"]
