from pathlib import Path
from typing import Any


class Logger:
    """The base class logs nothing. All but `check` run on rank 0 only."""

    def check(self) -> None:
        """Raise `Refusal` if this logger cannot work. It runs before any job starts."""

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        """`step` is 0 for a new run, or the step after which a resumed one goes on."""

    def log(self, row: dict[str, Any]) -> None:
        """A value that is not finite is None."""

    def log_file(self, name: str, path: Path, step: int) -> None:
        """A text (.txt) or an image (.png) that the recipe has logged."""

    def fail(self) -> None:
        """The run has failed. `close` follows."""

    def close(self) -> None:
        pass
