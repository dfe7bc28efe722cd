"""Precision plugins, chosen with `precision=`: a run's dtypes, autocast and fp16 loss scale.

Every strategy is given one. base.py says what to override.
"""

from launcher.precision.base import Precision
from launcher.precision.float8 import Float8Precision
from launcher.precision.half import HalfPrecision
from launcher.precision.mixed import MixedPrecision
from launcher.precision.scaler import LossScaler

__all__ = ["Float8Precision", "HalfPrecision", "LossScaler", "MixedPrecision", "Precision"]
