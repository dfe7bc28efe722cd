"""NCCL: gloo on the devices' memory, with NCCL's demands on tensors and its order of streams."""

import os
import warnings
from datetime import timedelta
from functools import cache, partial

import torch
from torch._C import DispatchKey
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from .kernels import has_kernel
from .runtime import Stream, index_of

_READ_ONLY = ("input", "inputs", "input_tensor", "input_tensors", "input_list")
_LACKING = (torch.int16, torch.uint16, torch.uint32)
_overrides = torch.library.Library("c10d", "IMPL")
_stream_of_nccl = cache(Stream)


class ProcessGroupNCCL(c10d.ProcessGroupGloo):
    """torch registers it for CUDA alone, so a CPU tensor finds no backend."""

    class Options:
        _timeout = None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install() -> None:
    vars(distributed_c10d).update(
        ProcessGroupNCCL=ProcessGroupNCCL,
        _NCCL_AVAILABLE=True,
        default_pg_nccl_timeout=timedelta(minutes=10),
    )
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        if namespace == "c10d" and has_kernel(name, "CUDA") and "monitored" not in short:
            operator = getattr(torch.ops.c10d, short).default
            # Replacing the CUDA kernel would mean calling the old one with the GIL held, which
            # gloo's thread needs to drop a tensor. From BackendSelect, it can be redispatched.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _overrides.impl(
                    operator, partial(_collective, operator), "BackendSelect", with_keyset=True
                )


def _collective(operator, keys, *values):
    keys = keys.remove(DispatchKey.BackendSelect)
    if not keys.has(DispatchKey.CUDA):
        return operator.redispatch(keys, *values)
    names = [argument.name for argument in operator._schema.arguments]
    arguments = dict(zip(names, values, strict=False))  # trailing defaults are left out
    on_device = {}  # by the id of its alias

    def alias(tensor, writes):
        _check(tensor, must_be_contiguous="base" in operator.name())
        on_host = torch.ops.simcuda.host_alias(tensor, writes)
        on_device[id(on_host)] = tensor
        return on_host

    # An asynchronous collective runs on NCCL's own stream, so a missing `wait` shows as a race.
    is_asynchronous = arguments.get("async_op", "async_op" in names)
    stream = _stream_of_nccl(index_of()) if is_asynchronous else torch.cuda.current_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SIM117
        with torch.cuda.stream(stream):
            aliases = [
                tree_map_only(torch.Tensor, partial(alias, writes=name not in _READ_ONLY), value)
                for name, value in arguments.items()
            ]
            result = operator.redispatch(keys, *aliases)
            outputs, work = result if isinstance(result, tuple) else (None, result)
            c10d.Work.unbox(work).wait()
            outputs = tree_map_only(torch.Tensor, lambda tensor: on_device[id(tensor)], outputs)
            first = [*on_device.values()][:1]
            work = torch.ops.simcuda.work(first if outputs is None else tree_leaves(outputs))
            for tensor in on_device.values() if is_asynchronous else ():
                tensor.record_stream(stream)  # NCCL keeps them until it has finished
    return (outputs, work) if isinstance(result, tuple) else work


def _check(tensor, must_be_contiguous: bool) -> None:
    if not tensor.is_cuda:
        raise ValueError("Tensors must be CUDA and dense")
    is_dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
    if not (tensor.is_contiguous() if must_be_contiguous else is_dense):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype in _LACKING:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    if tensor.device.index != int(own := os.environ.get("LOCAL_RANK", tensor.device.index)):
        raise RuntimeError(f"Duplicate GPU detected: {tensor.device} on local rank {own}")
