"""Optimizers' hooks and fused kernels."""

import importlib
from typing import Any

import torch
from torch import Tensor

_OPTIMIZER_MODULE = importlib.import_module("torch.optim.optimizer")
_FUSED_KERNELS = {torch.optim.Adam: torch._fused_adam_, torch.optim.AdamW: torch._fused_adamw_}


_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def step_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """`optimizer.step()`, with a fast path for fused Adam and AdamW on the CPU.

    Their `step` spends longer on finding its one kernel than a small model spends in it, so the
    kernel is called directly unless a hook, a wrapper or the profiler would notice.
    """
    calls = None if _is_observed(optimizer) else _fused_calls(optimizer)
    if calls is None:
        optimizer.step()
        return
    for group, (weights, gradients, means, squares, steps) in calls:
        torch._foreach_add_(steps, _ONE, alpha=1.0)  # a number would be wrapped for each tensor
        _FUSED_KERNELS[type(optimizer)](
            *(weights, gradients, means, squares, [], steps),
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
            grad_scale=getattr(optimizer, "grad_scale", None),
        )


def _is_observed(optimizer: Any) -> bool:
    return bool(
        type(optimizer) not in _FUSED_KERNELS
        or "step" in vars(optimizer)  # torch's schedulers put a wrapper there
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
        or _OPTIMIZER_MODULE._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def _fused_calls(optimizer: Any) -> list[tuple[dict[str, Any], Any]] | None:
    """Each group with its kernel's lists of tensors, or None if `step` has more to do than that."""
    calls, is_adamw = [], type(optimizer) is torch.optim.AdamW
    for group in optimizer.param_groups:
        is_usual = group.get("decoupled_weight_decay", is_adamw) == is_adamw
        if not (is_usual and group["fused"]) or group["amsgrad"] or type(group["lr"]) is not float:
            return None
        rows = []
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            if not (state := optimizer.state.get(weight)) or type(gradient) is not Tensor:
                return None
            rows.append((weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        # The CPU's kernel goes tensor by tensor. A GPU's needs them sorted by dtype first.
        if not all(row[0].is_cpu for row in rows):
            return None
        calls += [(group, zip(*rows, strict=True))] * bool(rows)
    return calls


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `state_dict` may give anything but the optimizer's `state` and `param_groups`."""
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    return type(optimizer).state_dict is not torch.optim.Optimizer.state_dict or bool(hooks)
