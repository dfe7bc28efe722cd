"""The edges of an update that need no engine."""

import pytest
import torch

from launcher.base.errors import Failure, Unsupported
from launcher.hardware import cpu_kernels
from launcher.hardware.cpu_kernels import WidenedKernels, replaced_kernels
from launcher.model.objective import named_means
from launcher.precision import LossScaler
from launcher.strategies.gradients import sum_of_squares
from tests.support.ranks import plan_for


def test_the_norm_of_a_large_gradient_does_not_depend_on_its_sharding():
    gradient = torch.randn(20_000_003, generator=torch.Generator().manual_seed(0))
    exact = gradient.double().square().sum().item()
    for parts in (1, 3):
        got = sum_of_squares(gradient.chunk(parts), gradient.device).item()
        assert got == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("result", "advice"),
    [(None, "weight"), (torch.ones(3), "shape"), ({"nll": torch.ones(())}, '"loss"')],
)
def test_a_loss_that_is_not_one_number_is_explained(result, advice):
    with pytest.raises(Failure, match=advice):
        named_means(result)


def test_endless_skipping_fails_the_run(train):
    with pytest.raises(Failure, match="last 5 steps were all skipped"):
        train("recipe=line", "optimizer=sgd", "optimizer.lr=1e30", "train.max_skipped=5")


def test_fp16_finds_its_scale_however_many_skips_that_takes(train):
    run = train("recipe=line", "precision=16", f"precision.initial_scale={2**50}", "train.steps=50")
    assert run.column("skipped")[:30] == [True] * 30 and run.record["updates"] > 5
    assert len(set(run.column("lr")[:30])) == 1


class Stubborn(LossScaler):
    def update(self, overflowed):
        self.scale = 3.0


def test_the_scaler_can_be_swapped(train):
    swap = f"precision.scaler._target_={__name__}.Stubborn"
    run = train("recipe=line", "precision=16", "precision.initial_scale=8", swap, "train.steps=3")
    assert run.column("loss_scale") == [8, 3, 3]


def test_half_init_builds_half_weights_and_leaves_buffers(train):
    run = train("recipe=normed", "precision=bf16-true", "precision.half_init=true", "train.steps=2")
    assert run.weights["1.weight"].dtype == torch.bfloat16
    assert run.weights["0.1.running_var"].dtype == torch.float32


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("optimizer._target_=torch.optim.Adafactor strategy=colossalai", "elementwise"),
        ("optimizer._target_=torch.optim.LBFGS", "closure"),
        ("optimizer._target_=torch.optim.Adam precision=16-true", "optimizer.eps"),
    ],
)
def test_optimizers_that_would_be_silently_wrong_are_refused(overrides, cause):
    with pytest.raises(Unsupported, match=cause):
        plan_for("optimizer=custom", *overrides.split())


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
    for context in (WidenedKernels(dtype), replaced_kernels()):
        with context:
            assert 0 < (gradient(dtype) - exact).norm() < 1.2 * (own - exact).norm()
    assert torch.equal(gradient(dtype), own)  # torch's kernel is back


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_as_compiled_code_calls_them_are_rounded_once(monkeypatch, dtype):
    monkeypatch.setattr(cpu_kernels, "has_fast_kernels", lambda dtype: False)
    bias, a, b = torch.randn(3, 40, 40, generator=torch.Generator().manual_seed(0)).to(dtype)
    wanted = torch.addmm(bias.float(), a.float(), b.float(), alpha=2).to(dtype)
    column_major = torch.empty(40, 40, dtype=dtype).T
    with replaced_kernels():
        assert torch.addmm(bias, a, b, alpha=2, out=column_major) is column_major
    assert torch.equal(column_major, wanted) and column_major.stride() == (1, 40)
