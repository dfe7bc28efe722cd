"""How a command that `launcher.run` has started tells it the run's folder, or why there is none."""

import os
import signal
from pathlib import Path

from launcher.base import signals
from launcher.base.files import write_json

OUTCOME_FILE = "LAUNCHER_OUTCOME_FILE"
_values: dict[str, str] = {}
_files: list[Path] = []


def attach() -> None:
    """The variable is taken out of the environment, since it is not for the ranks."""
    if name := os.environ.pop(OUTCOME_FILE, None):
        _files.append(Path(name))
        signals.die_with_parent(signal.SIGTERM)  # so the run saves and stops if its caller dies


def report(**values: object) -> None:
    _values.update({key: str(value) for key, value in values.items()})
    for file in _files:
        write_json(file, _values)
