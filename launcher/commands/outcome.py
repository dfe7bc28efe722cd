"""Pass a command's run folder, or its error, back to the `launcher.run` call that started it.

They are written to a JSON file whose path the caller has put in an environment variable.
"""

import os
import signal
from pathlib import Path

from launcher.base import signals
from launcher.base.files import write_json

OUTCOME_FILE = "LAUNCHER_OUTCOME_FILE"
_values: dict[str, str] = {}
_files: list[Path] = []


def attach() -> None:
    """Read the file's path, and remove the variable so that the ranks do not inherit it."""
    if name := os.environ.pop(OUTCOME_FILE, None):
        _files.append(Path(name))
        signals.die_with_parent(signal.SIGTERM)  # so the run saves and stops if its caller dies


def report(**values: object) -> None:
    """Add values to the file, if the command was started by `launcher.run`."""
    _values.update({key: str(value) for key, value in values.items()})
    for file in _files:
        write_json(file, _values)
