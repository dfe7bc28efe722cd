"""Copy a few numbers between the host and a device, with as little synchronisation as possible."""

from collections import defaultdict

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy of a host tensor. From pageable memory, the host might wait for the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Wait for a tensor's values, without blocking this process's other threads.

    A copy into pageable memory holds back their CUDA calls until it ends. When a rank has failed,
    the others wait here for ever, while another thread of theirs must copy out a checkpoint.
    """
    if not tensor.is_cuda:
        return tensor.cpu()
    copy = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return copy


def read_scalars(scalars: list[Tensor]) -> list[float]:
    """The values of 0-dim tensors, with one wait for each dtype among those on a GPU."""
    on_gpu: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for scalar in scalars:
        if scalar.is_cuda:
            on_gpu[scalar.dtype].append(scalar)
    values = {dtype: iter(download(torch.stack(each)).tolist()) for dtype, each in on_gpu.items()}
    return [next(values[each.dtype]) if each.is_cuda else each.item() for each in scalars]
