"""Import torch once, in the process that the ranks are then forked from."""

import gc
import importlib
import os
from functools import cache


@cache
def import_torch() -> None:
    # Asking the CUDA runtime whether there is a GPU would leave it broken in every child.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # Nothing imported here is garbage. Looking for some takes a fifth of the import's time, and
    # in a child it would copy every page that it shares with its parent.
    gc.disable()
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch._dynamo")  # building any optimizer imports it
    finally:
        gc.freeze()
        gc.enable()
    # A child hangs in OpenMP if its parent has started the thread pool, as user code might.
    torch.set_num_threads(1)
