"""Every use of torch's private names, in one file so that an upgrade of torch touches only this.

pyproject.toml has the oldest torch that they work on.
"""

import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Operations on many tensors at once

foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's L2 norm, in fp32."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.float32)


def foreach_clamp_(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


# Tensors and autograd

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
RAW_DATA: Any = vars(torch._C.TensorBase)["data"]  # the descriptor behind `Tensor.data`


version: Callable[[Tensor], int] = attrgetter("_version")
"""A number that grows with each write to a tensor in place."""


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_same_memory(first: Tensor, second: Tensor) -> bool:
    with without_torch_function():
        is_alike = (first.dtype, first.device) == (second.dtype, second.device)
        return is_alike and first.is_set_to(second)


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor that is alive has the same memory."""
    storage = getattr(
        tensor, "_local_tensor", tensor
    ).untyped_storage()  # which counts as a user too
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def storage_id(tensor: Tensor) -> int:
    """The same for tensors that share memory. Asking for its address would count as a write."""
    is_dense = tensor.layout == torch.strided and not is_wrapper(type(tensor))
    return int(tensor.untyped_storage()._cdata) if is_dense else id(tensor)


def is_freed(tensor: Tensor) -> bool:
    """Whether an engine has freed a tensor's storage. The tensor keeps its shape."""
    is_dense = (
        tensor.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
    return is_dense and tensor.numel() > 0 and not tensor.untyped_storage().size()


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy that shares its memory until either is written to. None if the tensor can have none.

    Memory that another library was given or has lent cannot be resized, and is written unseen.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # such as for shared memory
            return torch._lazy_clone(tensor.detach())
    return None


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nothing has asked to write to a tensor's memory since its `lazy_clone`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_wrapper(kind: type) -> bool:
    """Whether tensors of a class hold others, as DTensor's and torchao's do."""
    return hasattr(kind, "__tensor_flatten__")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is, without its history."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local.detach()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def saved_since(first: int, outputs: Sequence[Tensor]) -> Iterator[Any]:
    """The tensors that torch's operations have saved for backward, from node `first` to `outputs`.

    Each is a `SavedTensor` with `data`, which has no hooks yet.
    """
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen or node._sequence_nr() < first:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        for name in _saved_attributes(node.__class__):
            found = getattr(node, name)
            for saved in found if isinstance(found, tuple) else [found]:
                if getattr(saved, "data", None) is not None and saved.unpack_hook is None:
                    yield saved


@cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def output_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of what the forward operation behind an autograd node gave."""
    return [output.dtype for output in node._input_metadata]


def is_sparse_lookup(node: Any) -> bool:
    return bool(getattr(node, "_saved_sparse", False))


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Callable[[Tensor], None]]:
    """What `register_post_accumulate_grad_hook` has added."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def gradient_hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The tensor's own, live dictionaries of both those kinds of hook."""
    return list(filter(None, [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]))


def node_hooks(parameter: Tensor) -> list[Any]:
    """The hooks on the autograd node that accumulates a parameter's gradient.

    A node lists none, but it keeps them all in the dictionary that a new hook's handle refers to.
    """
    node: Any = torch.autograd.graph.get_gradient_edge(parameter).node
    hooks = []
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            hooks += [hook for hook in handle.hooks_dict_ref().values() if hook is not print]
    return hooks


def is_being_traced() -> bool:
    """Whether torch.compile is running operations only to record them, in any of its stages."""
    return torch._guards.TracingContext.try_get() is not None


def is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again, inside the backward."""
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of the dispatcher writes to."""
    return [
        args[place] if place < len(args) else kwargs.get(each.name)
        for place, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def argument_of(operator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an operator of the dispatcher is given under a name, or None."""
    names = (each.name for each in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}.get(name)


LOSS_KERNELS: dict[str, Any] = vars(torch._C._nn)
"""Where `cross_entropy` and `nll_loss` look their kernels up, on each call."""


def without_torch_function() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


# Modules


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, live dictionary of buffers."""
    return module._buffers


@contextmanager
def keeping_slots(model: nn.Module) -> Iterator[None]:
    """Puts back the submodules, parameters and buffers that are replaced meanwhile."""
    held = (each for m in model.modules() for each in (m._modules, m._parameters, m._buffers))
    kept: list[tuple[dict[str, Any], dict[str, Any]]] = [(slots, dict(slots)) for slots in held]
    yield
    for slots, before in kept:
        slots.update({name: value for name, value in before.items() if value is not None})


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own, live dictionary of parameters."""
    return module._parameters


@contextmanager
def without_weak_references(model: nn.Module) -> Iterator[None]:
    """Drop an RNN's weak references to its weights, which prevent swapping those in place."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    yield
    for module in recurrent:
        module._init_flat_weights()


def convert_own_state(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Run a module's override of `_apply`, the method behind `to`, if it has one."""
    if type(module)._apply is not nn.Module._apply:
        module._apply(convert)


@contextmanager
def without_sharding_load_hooks(model: nn.Module) -> Iterator[None]:
    """Keep `load_state_dict` from telling FSDP, which expects its own shards in the model."""
    hooks = {module: module._load_state_dict_post_hooks for module in model.modules()}
    for module, own in hooks.items():
        module._load_state_dict_post_hooks = {
            key: hook
            for key, hook in own.items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.")
        }
    try:
        yield
    finally:
        for module, own in hooks.items():
            module._load_state_dict_post_hooks = own


def has_running_statistics(module: nn.Module) -> bool:
    """Whether it is one of torch's batch or instance normalisations."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


local_batch_norm = nn.modules.batchnorm._BatchNorm.forward
"""The forward pass of a BatchNorm layer that uses no collective of its own."""


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own, live dictionaries of the hooks around `forward` and `state_dict`."""
    return [
        *(module._forward_pre_hooks, module._forward_hooks),
        *(module._state_dict_pre_hooks, module._state_dict_hooks),
    ]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


# Data


@contextmanager
def as_only_worker(dataset: Any, seed: int) -> Iterator[None]:
    """Meanwhile, `get_worker_info` says that this is the one worker which reads `dataset`."""
    worker = importlib.import_module("torch.utils.data._utils.worker")
    before = worker._worker_info
    vars(worker)["_worker_info"] = worker.WorkerInfo(
        id=0, num_workers=1, seed=seed, dataset=dataset
    )
    try:
        yield
    finally:
        vars(worker)["_worker_info"] = before


# Optimizers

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


# Tracing without memory

READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # behind `item` and `bool`


def fake_tensors() -> Any:
    """A mode in which new tensors have a shape, a dtype and a device, but no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return hasattr(getattr(tensor, "_local_tensor", tensor), "fake_mode")


def swap_in_place(tensor: Tensor, new: Tensor) -> None:
    """Turn a tensor into `new` in place, as `swap_tensors` would if it took fake tensors."""
    is_parameter = isinstance(tensor, nn.Parameter)
    new = nn.Parameter(new.detach(), tensor.requires_grad) if is_parameter else new.detach()
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, new)


def converting_fake_modules() -> AbstractContextManager[Any]:
    """Lets `Module.to` and the like work on fake tensors, which torch would try in vain to swap."""
    from unittest.mock import patch

    @torch.no_grad()
    def apply(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for module in model.modules() if recurse else [model]:
            for old in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if (new := convert(old)) is not old:
                    swap_in_place(old, new)
        return model

    return patch.object(nn.Module, "_apply", apply)


def outside_tracing() -> AbstractContextManager[Any]:
    """Turn dispatch modes off, to make real tensors even while `estimate` traces on fake ones."""
    context: AbstractContextManager[Any] = torch.utils._python_dispatch._disable_current_modes()
    return context


def is_inferring_shapes(own_mode: Any) -> bool:
    """Whether DTensor is trying an operation out on fake tensors of its own."""
    return torch._guards.active_fake_mode() not in (None, own_mode)


def init_fake_process_group(rank: int, size: int) -> None:
    """Start a process group of any size in this process alone. Its collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # which registers the backend

    torch.distributed.init_process_group("fake", store=HashStore(), rank=rank, world_size=size)


# Collectives

# torch 2.13 has renamed it, and warns of the old name.
all_gather_into = (
    getattr(torch.distributed, "all_gather_single", None)
    or torch.distributed.all_gather_into_tensor
)


def default_store() -> Any:
    """The key-value store through which the ranks met."""
    return distributed_c10d._get_default_store()


def set_default_timeout(timeout: timedelta) -> None:
    """For groups that are made later, such as an engine's. NCCL's would get ten minutes."""
    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


def unfinished_collectives() -> dict[str, str]:
    """The first collective that this rank still waits for in each group, from torch's recorder.

    A key names a group and the collective's number in it. torch before 2.8 records none for gloo.
    """
    waiting: dict[str, tuple[str, str]] = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(torch._C._distributed_c10d, name, None)
        for entry in json.loads(dump(True, True)).get("entries", []) if dump else []:
            if not (entry.get("retired") or entry.get("is_p2p")):
                group, kind = entry["process_group"][0], entry["profiling_name"].partition(":")[2]
                sizes = f" of {entry['input_sizes']}" if kind in ("all_reduce", "broadcast") else ""
                waiting.setdefault(group, (f"{group}/{entry['collective_seq_id']}", kind + sizes))
    return dict(waiting.values())


# CPU kernels

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def mkldnn_supports(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def temporary_kernels(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A library whose kernels are unregistered as the context ends."""
    return torch.library._scoped_library(namespace, "IMPL")


TENSOR_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{
        ("torch._utils", name): getattr(torch._utils, name)
        for name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
    },
    ("torch", "Size"): torch.Size,
}
"""The functions that a file of `torch.save` names to build its tensors, by module and name."""
