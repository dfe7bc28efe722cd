"""This installation of the launcher: its version, and where its files are."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

VERSION = "0.3.0"

PACKAGE = Path(__file__).resolve().parents[1]
FOLDERS = ("conf", "recipes")
# A wheel has those folders inside the package, and a checkout has them beside it.
SHIPPED = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent


def adopt_shipped_folders(shipped: Path = SHIPPED) -> None:
    """Make `launcher.recipes` and `launcher.conf` importable in a checkout, as in a wheel."""
    for name in FOLDERS:
        spec = ModuleSpec(f"launcher.{name}", None, is_package=True)
        spec.submodule_search_locations = [str(shipped / name)]
        sys.modules[spec.name] = module = module_from_spec(spec)
        setattr(sys.modules["launcher"], name, module)
