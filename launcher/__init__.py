"""Train a PyTorch recipe under any precision, strategy and hardware, here or on SLURM."""

from pathlib import Path

from launcher.base.errors import Refusal, Unsupported
from launcher.recipe import Recipe

__all__ = ["Recipe", "Refusal", "Unsupported"]
__version__ = "0.1.0"

# A wheel has conf/ and recipes/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent
SHIPPED = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
if SHIPPED != _PACKAGE:
    __path__.append(str(SHIPPED))
