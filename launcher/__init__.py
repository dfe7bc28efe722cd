"""Train a PyTorch recipe under any precision, strategy and hardware, here or on SLURM."""

from launcher.base.errors import Refusal, Unsupported
from launcher.base.shipped import SHIPPED as SHIPPED
from launcher.base.shipped import VERSION, adopt_shipped_folders
from launcher.recipe import Recipe

__all__ = ["Recipe", "Refusal", "Unsupported"]
__version__ = VERSION

adopt_shipped_folders()
