from contextlib import nullcontext

import pytest
import torch

from launcher.distributed.place import Place
from launcher.hardware import cpu, cpu_kernels
from launcher.hardware.cpu_kernels import UpcastKernels, replaced_kernels
from launcher.strategies.assembly import assemble
from tests import recipes
from tests.support.ranks import plan_for


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widened_kernels_are_as_accurate_as_torchs_own(dtype, masked):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 2, 2, 24, 16, generator=generator).to(dtype)
    mask = torch.randn(24, 24, generator=generator).to(dtype)

    def gradient(dtype):
        query, key, value, weight = leaf = inputs.to(dtype, copy=True).requires_grad_()
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask.to(dtype) if masked else None, is_causal=not masked
        )
        (mixed @ weight.mT).sin().sum().backward()
        return leaf.grad.double()

    exact, own = gradient(torch.float64), gradient(dtype)
    for context in (UpcastKernels(dtype), replaced_kernels()):
        with context:
            assert 0 < (gradient(dtype) - exact).norm() < 1.2 * (own - exact).norm()
    assert torch.equal(gradient(dtype), own)  # torch's kernel is back


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_addmm_with_an_out_argument_is_rounded_once(monkeypatch, dtype):
    monkeypatch.setattr(cpu_kernels, "has_fast_kernels", lambda dtype: False)
    bias, a, b = torch.randn(3, 40, 40, generator=torch.Generator().manual_seed(0)).to(dtype)
    wanted = torch.addmm(bias.float(), a.float(), b.float(), alpha=2).to(dtype)
    column_major = torch.empty(40, 40, dtype=dtype).T
    with replaced_kernels():
        assert torch.addmm(bias, a, b, alpha=2, out=column_major) is column_major
    assert torch.equal(column_major, wanted) and column_major.stride() == (1, 40)


@pytest.mark.parametrize("fast", [True, False])
def test_kernels_can_be_turned_off(monkeypatch, fast):
    monkeypatch.setattr(cpu, "has_fast_kernels", lambda dtype: False)
    replaced = []
    monkeypatch.setattr(cpu, "replaced_kernels", lambda: nullcontext(replaced.append(True)))
    hardware = assemble(plan_for("hardware=cpu", f"hardware.fast_kernels={fast}"))[1].hardware
    with hardware.activate(Place("test")):
        assert isinstance(hardware.compute_context(torch.float16), UpcastKernels) == fast
    assert bool(replaced) == fast


class Threaded(recipes.Line):
    def loss(self, model, batch):
        return {**super().loss(model, batch), "threads": torch.get_num_threads()}


@pytest.mark.cpu_only
def test_hardware_threads_sets_torchs_thread_count(cli):
    recipe = ["recipe=line", f"recipe._target_={__name__}.Threaded", "train.steps=1"]
    assert cli.train("run", *recipe, "hardware.threads=3").column("threads") == [3]
