import importlib.util

import torch


class Auto:
    """Stands in for the hardware that is there, until the job is planned."""

    @staticmethod
    def detect() -> str:
        """The option that suits this machine."""
        if torch.cuda.device_count():
            return "cuda"
        return "hpu" if importlib.util.find_spec("habana_frameworks") else "cpu"
