"""`Logger`, the base class of everything that can be chosen with `logger=`."""

from pathlib import Path
from typing import Any


class Logger:
    """Receives a run's metrics and media. The base class, `logger=none`, drops them.

    The command builds one and calls `check`. Rank 0 builds its own, and calls the other methods, so
    they must not use collectives. If one of those raises, the logger is turned off and training
    goes on.
    """

    def check(self) -> None:
        """Raise `Refusal` if this logger cannot work. It is called before any job starts."""

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        """Start or continue the log. It is called before any row, and again on each resume.

        `folder` is the run's folder, and `config` its config with secrets redacted. `step` is 0 for
        a new run, or the step after which a resumed one goes on. Later steps may have been logged
        before, and will come again.
        """

    def log(self, row: dict[str, Any]) -> None:
        """Record a logged step's or an evaluation's row of metrics. Training waits for this call.

        `row["step"]` is its step. A value that is not finite is None.
        """

    def log_file(self, name: str, path: Path, step: int) -> None:
        """Record a .txt or .png file, written by `context.log_text` or `context.log_image`."""

    def end(self, state: str) -> None:
        """Note how the run has ended. It is called just before `close`.

        `state` is `completed`, `pruned`, `stopped`, `cancelled` or `failed`. If rank 0 could not
        say so, as after a kill, another process builds the logger, and calls `open` first.
        """

    def close(self) -> None:
        """Flush and finish. It is called last, however the run has ended."""
