"""`strategy=colossalai` (ZeRO) and `strategy=colossalai_gemini`, through ColossalAI's Booster.

Importing this package does not import the engine.
"""

from launcher.strategies.colossalai.precision import ColossalAIPrecision
from launcher.strategies.colossalai.strategy import ColossalAI, Gemini

__all__ = ["ColossalAI", "ColossalAIPrecision", "Gemini"]
