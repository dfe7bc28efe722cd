"""Precision knows dtypes, casts and the loss scale."""

from launcher.precision.base import Precision
from launcher.precision.half import HalfPrecision
from launcher.precision.mixed import MixedPrecision
from launcher.precision.scaler import LossScaler

__all__ = ["HalfPrecision", "LossScaler", "MixedPrecision", "Precision"]
