"""Clusters start a plan's processes: on this machine, through SLURM, or under srun or torchrun.

`base.py` has the interface. Importing this package does not import torch.
"""

import importlib

# Configs name these classes here. They are imported on demand, so that `status` starts quickly.
_HOMES = {"Local": "local", "Slurm": "slurm.cluster"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
