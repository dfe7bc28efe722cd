"""What CUDA's plugin makes of a machine. torch's answers about the GPUs are doubles."""

import pytest
import torch

from launcher import Refusal
from launcher.distributed.place import Place
from launcher.hardware import CUDA


def test_a_gpu_that_torch_cannot_start_is_refused_with_the_fix(monkeypatch):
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
def test_a_task_that_sees_only_its_own_gpu_takes_that(monkeypatch, variable, value, index):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv(variable, value)
    assert CUDA(devices=4).environment(Place("", 3, 4, 3, 4))["LOCAL_RANK"] == index
