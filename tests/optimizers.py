"""Optimizers that keep their state in the ways that other libraries' do."""

import importlib.util
import sys
from collections import deque

import torch


class Wrapper(torch.optim.Optimizer):
    """Its state is that of the optimizer inside it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.Adam(
            [p for g in self.param_groups for p in g["params"]], lr, eps=0.01
        )

    def step(self, closure=None):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Pair(torch.optim.Optimizer):
    """Its state dict has a form of its own, and its constructor reads the groups."""

    def __init__(self, param_groups, lr):
        matrices, rest = param_groups
        self.parts = [torch.optim.Adam([matrices], lr), torch.optim.SGD([rest], lr, momentum=0.9)]
        super().__init__([part.param_groups[0] for part in self.parts], {"lr": lr})

    def step(self, closure=None):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state):
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        self.param_groups = [part.param_groups[0] for part in self.parts]


class Nested(torch.optim.Optimizer):
    """Keeps recent gradients, a matrix for each axis, a tensor in its groups and a count."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        count = self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["scale"] = 0.9 * group.get("scale", torch.ones(()))
            for p in group["params"]:
                state = self.state[p]
                state.setdefault("recent", deque(maxlen=3)).append(p.grad.clone())
                factors = state.setdefault("factors", {"axes": [torch.eye(n) for n in p.shape]})
                size = sum(factor.mul_(0.9).mean() for factor in factors["axes"])
                p -= group["lr"] * group["scale"] * (1 + size) * sum(state["recent"]) / count


class Slowing(torch.optim.SGD):
    """Keeps a rate of its own in its groups."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["adapted_lr"] = 0.7 * group.get("adapted_lr", 1.0)
            for p in group["params"]:
                p.grad.mul_(group["adapted_lr"])
        super().step()


class Counting(torch.optim.AdamW):
    """AdamW's update, with some nested state beside its own."""

    def step(self, closure=None):
        super().step()
        for state in self.state.values():
            state.setdefault("past", {"steps": []})["steps"].append(state["step"].clone())


class Unsavable(torch.optim.SGD):
    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["helpers"] = [object()]
        super().step()


def __getattr__(name):
    """timm's schedulers, without the rest of timm, which needs torchvision."""
    if not name.endswith("Scheduler"):
        raise AttributeError(name)
    if "timm" not in sys.modules:
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    return getattr(importlib.import_module("timm.scheduler"), name)
