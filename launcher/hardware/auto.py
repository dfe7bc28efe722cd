"""`hardware=auto`, the default: use the accelerator that this machine has."""

import importlib.util

import torch


class Auto:
    """A placeholder in the config. Planning replaces it with the class that `detect` chooses."""

    @staticmethod
    def detect() -> str:
        """The name of the `hardware=` option that suits this machine."""
        if torch.cuda.device_count():
            return "cuda"
        return "hpu" if importlib.util.find_spec("habana_frameworks") else "cpu"
