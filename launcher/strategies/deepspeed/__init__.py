"""`strategy=deepspeed`: ZeRO stages 0 to 3. Importing this package does not import the engine.

strategy.py is the entry point. user_config.py and reconcile.py check a user's JSON config in the
command, and internals.py drives the engine on the ranks.
"""

from launcher.strategies.deepspeed.precision import DeepSpeedPrecision
from launcher.strategies.deepspeed.strategy import DeepSpeed

__all__ = ["DeepSpeed", "DeepSpeedPrecision"]
