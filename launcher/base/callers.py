"""Inspect the call stack, to tell a user's code from an engine's, torch's and the launcher's."""

import sys
import traceback
from collections.abc import Collection
from types import FrameType

_ENGINES = ("deepspeed.", "colossalai.", "torch.distributed.fsdp.", "launcher.strategies.")
_LIBRARIES = ("torch.", "launcher.", "contextlib.", "copy.", *_ENGINES)
DRIVERS = ("launcher.training.", "launcher.optim.", "launcher.worker.", "launcher.reloading.")
"""The packages that call a recipe. A frame of theirs ends the user's part of a stack."""
_AUTOGRAD = "torch.autograd.graph."  # starts a backward pass, whoever has asked for it


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def is_engine_calling() -> bool:
    """Whether an engine's frame lies between here and the launcher's call into user code."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and not _module(frame).startswith((*DRIVERS, _AUTOGRAD)):
        if _module(frame).startswith(_ENGINES):
            return True
        frame = frame.f_back
    return False


def is_caller_mentioning(words: Collection[str]) -> bool:
    """Whether the innermost user function has any of `words` among its names or constants."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next((frame for frame in frames if not _module(frame).startswith(_LIBRARIES)), None)
    code = caller.f_code if caller else None
    return code is not None and any(w in code.co_names or w in code.co_consts for w in words)


def users_line(error: BaseException | None = None) -> str:
    """` (at FILE:LINE)` for the innermost user's code behind an error, or on this stack."""
    frames = traceback.walk_stack(None)
    if error is not None:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    for frame, line in frames:
        if _module(frame).startswith(DRIVERS):
            break
        if not _module(frame).startswith(_LIBRARIES) or _module(frame).startswith("launcher.rec"):
            return f" (at {frame.f_code.co_filename}:{line})"
    return ""
