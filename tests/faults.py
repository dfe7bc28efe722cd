"""Recipes that suffer the faults which the environment lists, each of them once."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from launcher import Callback, context
from launcher.checkpoints import store
from launcher.training import clock
from tests import recipes

ERRORS = {
    "device": "CUDA error: uncorrectable ECC error encountered",
    "network": "NCCL error in: ProcessGroupNCCL.cpp, remote process exited or network error",
    "assert": "CUDA error: device-side assert triggered",
}


def faults(*each):
    """A command's variables. A fault is "KIND PLACE STEP RANK", with "always" if it comes again.

    RANK may be a node's name. At the place "start", STEP counts the run's incidents.
    """
    return {"FAULTS": json.dumps(each)}


def strike(place, step):
    """A fault strikes at its step, or at the first chance after it."""
    for number, fault in enumerate(json.loads(os.environ.get("FAULTS", "[]"))):
        kind, where, when, rank, *always = fault.split()
        is_here = rank in (os.environ["RANK"], os.environ.get("SLURMD_NODENAME"))
        mark = Path(context.folder, f"fault-{number}")
        if where == place and is_here and step >= int(when) and (always or not mark.exists()):
            mark.touch()
            suffer(kind)


def suffer(kind):
    if kind in ERRORS:
        raise RuntimeError(ERRORS[kind])
    if kind == "hang":
        time.sleep(1000)
    elif kind == "crash":
        ctypes.string_at(0)
    elif kind == "exit":
        os._exit(1)
    elif kind == "task":
        os.kill(os.getppid(), signal.SIGKILL)
    else:
        os.kill(os.getpid(), getattr(signal, kind))


class Striking:
    """Mixed into a recipe. While the file `hold` exists, each step from `slow_from` on is slow."""

    def __init__(self, slow_from=None, **arguments):
        super().__init__(**arguments)
        self.slow_from = slow_from

    def model(self):
        clock.SHORTEST_TIMEOUT = float(os.environ.get("SHORTEST_TIMEOUT", 60))
        strike("start", len(json.loads(Path(context.folder, "run.json").read_text())["incidents"]))
        write = store.write_tensors
        store.write_tensors = lambda *arguments: strike("save", self.step) or write(*arguments)
        register_optimizer_step_post_hook(lambda *_: strike("optimizer", self.step))
        return super().model()

    def loss(self, model, batch):
        if not model.training:
            strike("evaluation", self.step)
        elif torch.is_grad_enabled():
            strike("forward", self.step)
            if self.step >= (self.slow_from or float("inf")) and Path("hold").exists():
                time.sleep(0.4)
        means = super().loss(model, batch)
        if means["loss"].requires_grad:
            means["loss"].register_hook(lambda _: strike("backward", self.step))
        return means


class Unlucky(Striking, recipes.Stochastic):
    pass


class UnluckyLine(Striking, recipes.Line):
    """It draws no random numbers, so another number of ranks gives the same training."""


class UnluckyNormed(Striking, recipes.Normed):
    pass


class Hooks(Callback):
    def on_step_end(self, metrics):
        strike("hook", context.step)


class CountingHooks(Hooks):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, metrics):
        self.steps += 1
        assert self.steps == context.step
        super().on_step_end(metrics)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
