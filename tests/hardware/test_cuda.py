"""The CUDA plugin's view of a machine, with torch's device queries mocked."""

import pytest
import torch

from launcher import Refusal
from launcher.distributed.place import Place
from launcher.hardware import CUDA
from launcher.hardware.cuda import known_tflops


def test_gpu_that_torch_cannot_start_is_refused_with_the_fix(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", too_old)
    with pytest.raises(Refusal, match=r"(?s)driver on your system is too old.*nvidia-smi"):
        CUDA().check_machine(torch.float32)


@pytest.mark.parametrize(
    ("variable", "value", "index"),
    [
        ("SLURM_GPUS_PER_TASK", "1", "0"),
        ("SLURM_TRES_PER_TASK", "cpu=8,gres/gpu=1", "0"),
        ("SLURM_TRES_PER_TASK", "cpu=8", "3"),
    ],
)
def test_slurm_task_that_sees_one_gpu_uses_device_zero(monkeypatch, variable, value, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv(variable, value)
    assert CUDA(devices=4).environment(Place("", 3, 4, 3, 4))["LOCAL_RANK"] == index


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peak_tflops_is_looked_up_by_gpu_name(gpu, peak):
    assert known_tflops(gpu, torch.bfloat16, tf32=False) == peak
