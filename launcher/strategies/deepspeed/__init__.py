"""DeepSpeed, stages 0 to 3. Importing this package does not import the engine."""

from launcher.strategies.deepspeed.precision import DeepSpeedPrecision
from launcher.strategies.deepspeed.strategy import DeepSpeed

__all__ = ["DeepSpeed", "DeepSpeedPrecision"]
