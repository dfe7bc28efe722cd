"""The checksum by which a change of a weight is noticed."""

import pytest
import torch

from launcher.inspection.writes import bit_checksum


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 1024, 5000])
def test_opposite_changes_do_not_cancel(size, dtype):
    torch.manual_seed(0)
    values = torch.full((size,), 1.5, dtype=dtype)
    assert bit_checksum(values) == bit_checksum(values.clone())
    for _ in range(50):
        changed = values.clone()
        changed[torch.randperm(size)[:2]] += torch.tensor([0.25, -0.25], dtype=dtype)
        assert bit_checksum(changed) != bit_checksum(values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [-1, 0.5, 2])
def test_scaling_a_whole_matrix_changes_its_checksum(dtype, factor):
    values = (1 + torch.rand(1024, 1024, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert bit_checksum(values * factor) != bit_checksum(values)
