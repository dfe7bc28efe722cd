"""`hardware=cuda`: one NVIDIA GPU for each rank, over NCCL."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.distributed.place import Place
from launcher.hardware.base import Hardware

# TFLOP/s of dense products in fp32, TF32 and half precision, as NVIDIA rates them. The first
# pattern that a GPU's name has counts.
_PEAKS = {
    r"\bH100 PCIe": (51, 378, 756),
    r"\bH[12]00 NVL": (60, 417, 835),
    r"\bG?H[12]00\b": (67, 494, 989),
    r"\bA100\b": (19.5, 156, 312),
    r"\bL40S\b": (91.6, 183, 362),
    r"\bV100-SXM": (15.7, 15.7, 125),
}
_CONTEXT_BYTES = 1 << 30  # for what a process holds outside torch's allocator: kernels, and NCCL


def known_tflops(gpu: str, dtype: torch.dtype, tf32: bool) -> float | None:
    """The peak TFLOP/s of a GPU, by its name. None if it is unknown or only a MIG slice."""
    peaks = next((_PEAKS[name] for name in _PEAKS if re.search(name, gpu)), None)
    return None if peaks is None or "MIG" in gpu else peaks[tf32 if dtype == torch.float32 else 2]


class CUDA(Hardware):
    """One NVIDIA GPU for each rank. TF32 and cuDNN's attention are off unless asked for."""

    name = "cuda"
    device_type = "cuda"
    backend = "nccl"
    resource = "gpu"
    forkable = False  # a child cannot use CUDA if any import has touched it in the parent
    pins_memory = True

    def __init__(self, tf32: bool = False, cudnn_attention: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.tf32 = tf32
        self.cudnn_attention = cudnn_attention

    def count(self) -> int:
        return self.devices if _has_one_gpu_per_task() else torch.cuda.device_count()

    def check_machine(self, dtype: torch.dtype) -> None:
        super().check_machine(dtype)
        try:
            generation, _ = torch.cuda.get_device_capability()
        except (RuntimeError, AssertionError) as error:  # NVML has counted it without starting CUDA
            raise Refusal(
                f"this machine has a GPU, but torch {torch.__version__} cannot start it: "
                f"{str(error).strip().splitlines()[0]}\nInstall this version of torch in a build "
                "for the CUDA version that nvidia-smi shows, or update the driver, or use "
                "hardware=cpu."
            ) from None
        if generation >= 8:
            return
        gpu = torch.cuda.get_device_name()
        if dtype == torch.bfloat16:
            raise Unsupported(f"{gpu} has no bf16: that came with Ampere.\nUse precision=16.")
        if self.tf32:
            raise Unsupported(
                f"{gpu} has no TF32: that came with Ampere.\nUse hardware.tf32=false."
            )

    def environment(self, place: Place) -> dict[str, str | None]:
        return {**super().environment(place), "LOCAL_RANK": str(_cuda_index(place))}

    def setup(self, place: Place) -> None:
        self.device = torch.device("cuda", _cuda_index(place))
        torch.cuda.set_device(self.device)
        if place.jobs_on_device > 1:
            self._limit_memory(place.jobs_on_device)
        if _has_one_gpu_per_task() and place.local_size > 1:
            notice(
                "each task sees only its own GPU. If NCCL fails with 'invalid device ordinal', ask "
                "SLURM for --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
            )
        # cuDNN uses TF32 unless told not to, which would make precision=32 less than fp32.
        torch.backends.cuda.matmul.allow_tf32 = self.tf32
        torch.backends.cudnn.allow_tf32 = self.tf32
        # On an H100 torch prefers it, and it takes up to a second to plan for each new shape.
        torch.backends.cuda.enable_cudnn_sdp(self.cudnn_attention)

    def _limit_memory(self, jobs: int) -> None:
        """A job that needs more than its share then runs out of memory itself, and no other."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        share = max(total / jobs - _CONTEXT_BYTES, total / jobs / 2)
        torch.cuda.set_per_process_memory_fraction(share / total, self.device)

    def seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_pinned():
            # This keeps a channels-last layout, and takes an expanded tensor, unlike `pin_memory`.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def side_context(self) -> AbstractContextManager[Any]:
        return self._on_another_stream(torch.cuda.current_stream().record_event())

    @contextmanager
    def _on_another_stream(self, after: torch.cuda.Event) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.Stream(self.device)):
            after.synchronize()
            yield

    def timestamp(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        if not end.query():
            end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        tflops = self.peak_tflops or known_tflops(torch.cuda.get_device_name(), dtype, self.tf32)
        return tflops and tflops * 1e12

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def free_memory(self) -> float:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached


def _has_one_gpu_per_task() -> bool:
    """`srun --gpus-per-task=1` shows each task one GPU, as number 0."""
    get = os.environ.get
    per_task = get("SLURM_GPUS_PER_TASK") or "gpu" in get("SLURM_TRES_PER_TASK", "")  # from 23.11
    return bool(per_task) and torch.cuda.device_count() == 1


def _cuda_index(place: Place) -> int:
    return 0 if _has_one_gpu_per_task() else place.device_index
