"""Bounded number types, for the arguments of a recipe's or a plugin's constructor.

The launcher checks config values against these annotations before a job starts.
"""

import math
from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

__all__ = ["Count", "Fraction", "Natural", "NonNegative", "Positive"]

Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0), Lt(math.inf)]
NonNegative = Annotated[float, Ge(0), Lt(math.inf)]
Fraction = Annotated[float, Ge(0), Le(1)]
