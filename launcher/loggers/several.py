"""`logger=[tensorboard,mlflow]`: several loggers, of which each may fail without the others."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.base.secrets import redact
from launcher.loggers.base import Logger


class Several(Logger):
    """Passes each call on to its loggers, by name, and turns off one that raises."""

    def __init__(self, /, **loggers: Any) -> None:
        self.loggers: dict[str, Logger] = loggers

    def check(self) -> None:
        for name, logger in self.loggers.items():
            if not isinstance(logger, Logger):
                raise Refusal(
                    f"logger.{name} is not a logger.\nWith several, each has its keys under its "
                    f"own name, as in logger.{next(iter(self.loggers))}.{name}."
                )
            logger.check()

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self._tell_each(lambda logger: logger.open(folder, config, step))

    def log(self, row: dict[str, Any]) -> None:
        self._tell_each(lambda logger: logger.log(dict(row)))

    def log_file(self, name: str, path: Path, step: int) -> None:
        self._tell_each(lambda logger: logger.log_file(name, path, step))

    def end(self, state: str) -> None:
        self._tell_each(lambda logger: logger.end(state))

    def close(self) -> None:
        self._tell_each(lambda logger: logger.close())

    def _tell_each(self, call: Callable[[Logger], None]) -> None:
        for name, logger in list(self.loggers.items()):
            try:
                call(logger)
            except Exception as error:
                print(redact(traceback.format_exc()))
                del self.loggers[name]
                notice(
                    f"logger={name} failed and is now off ({error!r}). "
                    "Training goes on, and metrics.jsonl is complete."
                )
