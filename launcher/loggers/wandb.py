import html
import uuid
from pathlib import Path
from typing import Any, Literal

from launcher.base.files import write_text
from launcher.base.libraries import require
from launcher.loggers.base import Logger


class WandB(Logger):
    """Sends rows to Weights & Biases, continuing one run there across resumes."""

    def __init__(
        self,
        project: str = "launcher",
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        self._options: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
            "tags": tags,
            "mode": mode,
        }

    def check(self) -> None:
        require("logger=wandb", "wandb")

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        import wandb

        remembered = folder / "wandb-id.txt"
        if not remembered.exists():
            write_text(remembered, uuid.uuid4().hex[:12])
        self._run = wandb.init(
            id=remembered.read_text().strip(),
            resume="allow",
            dir=folder,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
            **self._options,
        )
        # W&B drops rows whose own step goes backwards, as ours does after a crash.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: dict[str, Any]) -> None:
        self._run.log({name: float(value) for name, value in row.items() if value is not None})

    def log_file(self, name: str, path: Path, step: int) -> None:
        import wandb

        if path.suffix == ".txt":
            value: Any = wandb.Html(f"<pre>{html.escape(path.read_text('utf-8'))}</pre>")
        else:
            value = wandb.Image(str(path))
        self._run.log({name: value, "step": step})

    def close(self) -> None:
        self._run.finish()
