"""`logger=tensorboard`: writes a run's metrics, texts and images as TensorBoard events."""

import textwrap
from pathlib import Path
from typing import Any

from launcher.base.libraries import require
from launcher.loggers.base import Logger


class TensorBoard(Logger):
    """Writes rows as TensorBoard events, in the run's tensorboard/ folder."""

    def check(self) -> None:
        require("logger=tensorboard", "tensorboard")

    def open(self, folder: Path, config: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides the steps that were logged after the checkpoint, and now run again.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)
        self._step = step

    def log(self, row: dict[str, Any]) -> None:
        self._step = row["step"]
        for name, value in row.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, float(value), row["step"])

    def log_file(self, name: str, path: Path, step: int) -> None:
        import numpy as np
        from PIL import Image

        if path.suffix == ".txt":  # TensorBoard reads Markdown, which leaves indented text alone
            self._writer.add_text(name, textwrap.indent(path.read_text("utf-8"), "    "), step)
            return
        with Image.open(path) as image:
            self._writer.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")

    def end(self, state: str) -> None:
        self._writer.add_text("launcher_state", state, self._step)

    def close(self) -> None:
        self._writer.close()
