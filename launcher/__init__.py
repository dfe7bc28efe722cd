"""Train a PyTorch recipe under any precision, strategy and hardware, here or on SLURM."""

import importlib
from typing import TYPE_CHECKING, Any

from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.base.shipped import SHIPPED as SHIPPED
from launcher.base.shipped import VERSION, adopt_shipped_folders
from launcher.callback import Callback
from launcher.gathering import gather
from launcher.marks import after_step, frozen, phase, rollout
from launcher.means import Mean
from launcher.mixture import Mixture
from launcher.recipe import Recipe
from launcher.running import context
from launcher.streams import Streams

if TYPE_CHECKING:
    from launcher.api import Run, run, runs
    from launcher.data.token_shards import TokenShards

__all__ = [
    "Callback",
    "Mean",
    "Mixture",
    "Recipe",
    "Refusal",
    "Run",
    "Streams",
    "TokenShards",
    "Unsupported",
    "after_step",
    "context",
    "frozen",
    "gather",
    "notice",
    "phase",
    "rollout",
    "run",
    "runs",
]
__version__ = VERSION

adopt_shipped_folders()


def __getattr__(name: str) -> Any:
    """These names import much that a quick command should not wait for."""
    if name in ("Run", "run", "runs"):
        return getattr(importlib.import_module("launcher.api"), name)
    if name == "TokenShards":
        return importlib.import_module("launcher.data.token_shards").TokenShards
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
