"""`strategy=fsdp`: torch's FSDP2, which shards weights, gradients and optimizer state by block."""

from launcher.strategies.fsdp.precision import FSDPPrecision
from launcher.strategies.fsdp.strategy import FSDP

__all__ = ["FSDP", "FSDPPrecision"]
