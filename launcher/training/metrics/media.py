"""Rank 0's side of `context.log_text` and `context.log_image`."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.base.errors import Failure
from launcher.base.files import write_bytes
from launcher.base.notices import notice
from launcher.records import media
from launcher.running import Kind, context

_CHANNELS = (1, 3, 4)


class MediaLog:
    """Writes each name once per step, and tells the loggers while there are any."""

    def __init__(self, run: Path) -> None:
        self.on_written: Callable[[str, Path, int], None] | None = None
        self._run, self._process = run, os.getpid()
        self._last_steps: dict[str, int] = {}

    def continue_from(self, step: int) -> None:
        """Later steps will run again, and log what they then do."""
        for name, files in media.logged_in(self._run).items():
            for number, path in files.items():
                if number > step and number != self._last_steps.get(name):
                    path.unlink()

    def __call__(self, kind: Kind, name: str, value: Any) -> None:
        name, step = (
            "/".join(filter(None, ["ema" * context.is_ema, context.eval_set, str(name)])),
            context.step,
        )
        if self._last_steps.get(name) == step:  # a loss runs once for each micro-batch
            return
        self._last_steps[name] = step
        contents = str(value).encode(errors="replace") if kind == "text" else _as_png(name, value)
        path = media.path_for(self._run, name, step, kind)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, contents)
        except OSError as error:
            notice(f"warning: the {kind} {name} could not be written: {error.strerror}.")
            return
        if self.on_written and os.getpid() == self._process:  # and not a loader's worker
            self.on_written(name, path, step)


def _as_png(name: str, image: Any) -> bytes:
    from PIL import Image

    picture = image if isinstance(image, Image.Image) else Image.fromarray(_pixels(name, image))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _pixels(name: str, image: Any) -> Any:
    values = image.detach().cpu() if torch.is_tensor(image) else torch.tensor(np.array(image))
    if values.ndim == 3 and len(values) in _CHANNELS and values.shape[2] not in _CHANNELS:
        values = values.permute(1, 2, 0)
    if values.ndim != 2 and (values.ndim != 3 or values.shape[2] not in _CHANNELS):
        raise Failure(
            f"log_image({name!r}) was given shape {list(values.shape)}.\nGive one image: rows by "
            "columns, with 1, 3 or 4 channels before or after them if it has any."
        )
    values = values.squeeze(2) if values.ndim == 3 else values
    is_bytes = not values.is_floating_point() and values.dtype != torch.bool
    levels = values.float().nan_to_num() * (1 if is_bytes else 255)
    return levels.round().clamp(0, 255).to(torch.uint8).numpy()
