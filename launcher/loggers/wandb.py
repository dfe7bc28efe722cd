"""`logger=wandb`: sends a run's metrics, texts and images to Weights & Biases."""

import html
import os
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from launcher.base.files import write_text
from launcher.base.libraries import require
from launcher.loggers.base import Logger

_FINISH_SECONDS = 30  # a requeue waits for this, with the time limit close
_BUFFERED_SECONDS = 60  # for which W&B's process may hold a row before it is sent


class WandB(Logger):
    """Sends rows to Weights & Biases, continuing one run there across resumes."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "project": project or os.environ.get("WANDB_PROJECT") or "launcher",
            "entity": entity,
            "name": name,
            "group": group,
            "tags": tags,
            "mode": mode,
        }
        self._recent: deque[tuple[float, dict[str, float]]] = deque()  # rows, with their times
        self._exit_code = 0

    def check(self) -> None:
        require("logger=wandb", "wandb", ">=0.27")

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        id_file = folder / "wandb-id.txt"
        if not id_file.exists():
            write_text(id_file, uuid.uuid4().hex[:12])
        self._options |= {"id": id_file.read_text().strip(), "dir": folder, "config": config}
        self._connect()

    def _connect(self) -> None:
        import wandb

        settings = wandb.Settings(console="off", finish_timeout=_FINISH_SECONDS)
        self._run = wandb.init(
            resume="allow", allow_val_change=True, settings=settings, **self._options
        )
        # W&B drops rows whose own step goes backwards, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def _reconnecting(self, call: Callable[[], object]) -> None:
        """Make a call, and if W&B's service process has died, restart it and resend recent rows.

        SLURM signals every process of a job, which ends that one with the rows that it still held.
        """
        import wandb

        try:
            call()
        except ConnectionError:
            with suppress(ConnectionError):
                wandb.teardown()
            self._connect()
            arrived = self._run.summary.get("step", 0)
            for _, row in self._recent:
                if row["step"] >= arrived:
                    self._run.log(row)
            call()

    def log(self, row: dict[str, Any]) -> None:
        numbers = {name: float(value) for name, value in row.items() if value is not None}
        self._reconnecting(lambda: self._run.log(dict(numbers)))
        self._recent.append((now := time.monotonic(), numbers))
        while self._recent[0][0] < now - _BUFFERED_SECONDS:
            self._recent.popleft()

    def log_file(self, name: str, path: Path, step: int) -> None:
        import wandb

        if path.suffix == ".txt":
            value: Any = wandb.Html(f"<pre>{html.escape(path.read_text('utf-8'))}</pre>")
        else:
            value = wandb.Image(str(path))
        self._reconnecting(lambda: self._run.log({name: value, "step": step}))

    def end(self, state: str) -> None:
        self._exit_code = int(state == "failed")
        self._reconnecting(lambda: self._run.summary.update({"launcher_state": state}))

    def close(self) -> None:
        self._reconnecting(lambda: self._run.finish(exit_code=self._exit_code))
