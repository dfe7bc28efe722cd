"""The types that plugins are handed, and the helpers that plugins and recipes share."""

from launcher.base.errors import suggest
from launcher.base.libraries import require
from launcher.distributed.place import Place
from launcher.distributed.world import World
from launcher.runs.plan import Plan
from launcher.runs.settings import CheckpointSettings, TrainSettings
from launcher.targets import Factory

__all__ = [
    "CheckpointSettings",
    "Factory",
    "Place",
    "Plan",
    "TrainSettings",
    "World",
    "require",
    "suggest",
]
