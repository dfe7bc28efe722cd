"""`precision=fp8`: fp8 matrix products in the blocks' linear layers, through torchao."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.base.errors import Unsupported, some
from launcher.base.libraries import require
from launcher.base.notices import notice
from launcher.precision.mixed import MixedPrecision
from launcher.records.plan import Plan

_MULTIPLE = 16  # fp8 kernels need both dimensions of a weight to be multiples of it
_MIN_CAPABILITY = (8, 9)  # Ada and Hopper


class Float8Precision(MixedPrecision):
    """bf16, with the products of the blocks' linear layers in fp8, through torchao.

    Each row has a scale of its own. One for a whole tensor would make a sample's result depend on
    the others in its micro-batch.
    """

    def __init__(self, emulate: bool = False, cast_inputs: bool = False) -> None:
        super().__init__("bfloat16", cast_inputs)
        self.name = "fp8"
        self.emulate = emulate

    @property
    def narrowest_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def check(self, plan: Plan) -> None:
        require(plan.choice("precision"), "torchao", ">=0.13")
        super().check(plan)

    def convert_blocks(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device
    ) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        is_emulated = self.emulate or device.type != "cuda"
        if is_emulated:
            notice(
                "fp8 is emulated here: it rounds as a GPU with fp8 would, and is slower than bf16."
            )
        elif torch.cuda.get_device_capability(device) < _MIN_CAPABILITY:
            raise Unsupported(
                f"{torch.cuda.get_device_name(device)} has no fp8: that came with Ada and Hopper.\n"
                "Use precision=bf16, or precision.emulate=true for the same numbers, slowly."
            )
        rowwise = Float8LinearConfig.from_recipe_name("rowwise")
        config = replace(rowwise, emulate=is_emulated, pad_inner_dim=True)
        for layer in _eligible_layers(model, blocks):
            # Keep the layer, which has the hooks and names, and borrow only torchao's forward.
            template = nn.Linear(
                layer.in_features, layer.out_features, layer.bias is not None, "meta"
            )
            converted = convert_to_float8_training(template, config=config)
            vars(layer)["forward"] = partial(_forward_in_fp8, layer, converted)


def _eligible_layers(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Linear]:
    inside = {module for block in blocks for module in block.modules()}
    linear = {n: m for n, m in model.named_modules() if m in inside and isinstance(m, nn.Linear)}
    skipped = [
        name
        for name, m in linear.items()
        if type(m) is not nn.Linear or m.in_features % _MULTIPLE or m.out_features % _MULTIPLE
    ]
    if len(skipped) == len(linear):
        raise Unsupported(
            "precision=fp8 takes the nn.Linear layers of the recipe's blocks whose sizes are "
            f"multiples of {_MULTIPLE}, and there are none.\nUse precision=bf16, or name the "
            "blocks in blocks()."
        )
    if skipped:
        notice(
            f"{some(skipped, 3)} stay in bf16: fp8 needs a plain nn.Linear, with "
            f"sizes that are multiples of {_MULTIPLE}."
        )
    return [layer for name, layer in linear.items() if name not in skipped]


def _forward_in_fp8(layer: nn.Linear, converted: nn.Module, input: Tensor) -> Tensor:
    if not input.numel():  # an expert without tokens, for which torchao finds no scale
        return functional.linear(input, layer.weight, layer.bias)
    # Round to bf16 first, so that all strategies agree: some have only bf16 weights here.
    weights = {"weight": layer.weight, **({} if layer.bias is None else {"bias": layer.bias})}
    weights = {key: tensor.bfloat16() for key, tensor in weights.items()}
    output: Tensor = torch.func.functional_call(converted, weights, input.bfloat16())
    return output
