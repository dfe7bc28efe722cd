"""A recipe that was given to `launcher.run` as an object, perhaps of a class in a notebook."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal
from launcher.recipe import Recipe


class Pickled(Recipe):
    """Represents that recipe in a config. Building it gives the recipe that `file` holds."""

    def __new__(cls, file: Path) -> Any:
        if not file.is_file():
            raise Refusal(f"{file}, which holds the recipe, is gone.\nRestore it.")
        return pickle.loads(file.read_bytes())

    def __init__(self, file: Path) -> None:
        """This never runs. It only declares the key."""


def own_copy(config: Mapping[str, Any], run: Path) -> dict[str, str]:
    """The config value that points to a run's own copy of its recipe, if that is a pickled one."""
    is_pickled = config["recipe"].get("_target_") == f"{__name__}.Pickled"
    return {"recipe.file": str(run / ".launcher" / "recipe.pkl")} if is_pickled else {}
