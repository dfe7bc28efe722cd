"""What a fork server imports."""

import gc
import importlib
import os

from launcher.base.libraries import import_torch, installed_version

import_torch()
torch = importlib.import_module("torch")
if "SIMCUDA_LIBRARY" in os.environ:
    # Simulated GPUs survive a fork, which spares each rank its imports. `cli.fresh` does not.
    importlib.import_module("launcher.hardware").CUDA.forkable = True
    # torch renews its thread pool after a fork. Left to autograd's device threads, that is a race.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
for module in ("commands.train", "commands.resume", "config.plugin_checks", "worker.session"):
    importlib.import_module(f"launcher.{module}")
for engine in ("deepspeed", "colossalai"):
    if installed_version(engine):
        importlib.import_module(f"launcher.strategies.{engine}.internals")
for module in ("tests.hazards", "tests.zoo", "torch.distributed.fsdp", "torch.distributed.tensor"):
    importlib.import_module(module)
if installed_version("peft") and not os.environ.get("QUICK_TESTS"):
    for recipe in importlib.import_module("tests.zoo").ZOO.values():
        recipe().build()  # which imports its model
if installed_version("scikit-learn") and not os.environ.get("QUICK_TESTS"):
    importlib.import_module("sklearn.datasets")
if installed_version("lightning") and not os.environ.get("QUICK_TESTS"):
    importlib.import_module("tests.lightning.modules")
if installed_version("peft") and not os.environ.get("QUICK_TESTS"):
    importlib.import_module("tests.hf.models")
gc.freeze()
