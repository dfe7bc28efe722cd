"""Import ColossalAI without the libraries that it needs only for LoRA and GaLore."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

_OPTIONAL = (
    *("peft", "peft.utils", "peft.utils.other", "peft.utils.save_and_load"),
    *("bitsandbytes", "bitsandbytes.optim", "bitsandbytes.optim.optimizer"),
    "galore_torch",
)


class _Placeholder(ModuleType):
    """A module that has an empty class of every name."""

    def __getattr__(self, name: str) -> Any:
        if not name[0].isalpha():
            raise AttributeError(name)
        return type(name, (), {})


def import_booster() -> None:
    """Import the Booster with placeholders for its optional libraries.

    Those may be absent. If present, they take ten seconds to import, and one may try a download.
    """
    loaded = {name.partition(".")[0] for name in _OPTIONAL if name in sys.modules}
    stand_ins = [name for name in _OPTIONAL if name.partition(".")[0] not in loaded]
    sys.modules.update({name: _Placeholder(name) for name in stand_ins})
    try:
        with _torchscript_optional():
            importlib.import_module("colossalai.booster.plugin")
    finally:
        for name in stand_ins:
            del sys.modules[name]


@contextmanager
def _torchscript_optional() -> Iterator[None]:
    """torch 2.16 has no `jit.script`, with which the engine decorates some plain functions."""
    if hasattr(torch.jit, "script"):
        yield
        return
    vars(torch.jit)["script"] = lambda function: function
    try:
        yield
    finally:
        del vars(torch.jit)["script"]
