"""Public imports for plugin authors: the types that plugins are given, and two helpers.

The base classes are in `launcher.strategies`, `launcher.precision`, `launcher.hardware`,
`launcher.loggers` and `launcher.schedules`.
"""

from launcher.base.errors import suggest
from launcher.base.libraries import require
from launcher.distributed.place import Place
from launcher.distributed.world import World
from launcher.records.plan import Plan
from launcher.records.settings import CheckpointSettings, TrainSettings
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
