import gc
import importlib

from launcher.base.libraries import import_torch, installed_version

import_torch()
for module in ("commands.train", "commands.resume", "config.plugin_checks", "training.session"):
    importlib.import_module(f"launcher.{module}")
for engine in ("deepspeed", "colossalai"):
    if installed_version(engine):
        importlib.import_module(f"launcher.strategies.{engine}.internals")
importlib.import_module("tests.recipes")
gc.freeze()
