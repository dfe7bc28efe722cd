"""Turn config nodes that have a `_target_` into objects: check them, then let Hydra build them."""

from launcher.targets.conversion import convert
from launcher.targets.introspection import locate, parameters
from launcher.targets.target import Target
from launcher.targets.translation import Factory, escaped, is_set, unescaped

__all__ = ["Factory", "Target", "convert", "escaped", "is_set", "locate", "parameters", "unescaped"]
