"""Build a recipe's model, refuse one that no strategy could train, and find its tied tensors."""

import torch
from torch import nn

from launcher.base.errors import Refusal, some
from launcher.base.notices import notice
from launcher.data.seeding import derive, seed_host
from launcher.distributed.torch_internals.modules import (
    buffer_slots,
    is_persistent,
    parameter_slots,
)
from launcher.recipe import Recipe


def build_model(recipe: Recipe, seed: int) -> nn.Module:
    """Call `recipe.model()` under a seed that is the same on every rank, and check the result."""
    seed_host(derive(seed, "model"))
    model = recipe.model()
    if not isinstance(model, nn.Module):
        raise Refusal(f"the recipe's model() gave a {type(model).__name__}, not an nn.Module.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise Refusal(f"{name} is lazy.\nRun one batch through the model in model().")
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise Refusal(
                f"{name} is {parameter.dtype}, and precision= chooses among real types of at most "
                "32 bits.\nBuild it in float32; view_as_complex can pair real numbers in forward."
            )
        if not _is_channels_last(parameter):
            parameter.data = parameter.data.contiguous()
    for name, module in model.named_modules():
        is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_lookup and module.sparse and any(p.requires_grad for p in module.parameters()):
            raise Refusal(
                f"{name} has sparse gradients, which cannot be clipped or sharded.\n"
                "Use sparse=False."
            )
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise Refusal(
                f"{name} has extra state, which a checkpoint cannot hold.\nKeep it in buffers."
            )
    return model


def _is_channels_last(tensor: torch.Tensor) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=kind) for kind in formats)


def undo_channels_last(model: nn.Module, who: str) -> None:
    """Make the parameters contiguous, for a strategy that flattens them."""
    strided = {name: p for name, p in model.named_parameters() if not p.is_contiguous()}
    for parameter in strided.values():
        parameter.data = parameter.data.contiguous()
    if strided:
        notice(
            f"{who} takes only contiguous weights, so {some(strided, 3)} are no longer "
            "channels_last. That may cost speed; strategy=ddp keeps the format."
        )


def aliases_of(model: nn.Module) -> dict[str, str]:
    """Map each extra name of a tied weight, or of a reused module's buffer, to its first name."""
    first: dict[int, str] = {}
    tensors = [
        (f"{prefix}.{key}".lstrip("."), tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in (*parameter_slots(module).items(), *buffer_slots(module).items())
        if tensor is not None and is_persistent(module, key)
    ]
    if other := sorted(model.state_dict().keys() ^ dict(tensors).keys()):
        notice(
            f"the model's state_dict() differs from its parameters and buffers in "
            f"{some(other, 3)}. Checkpoints and model.safetensors hold the parameters and "
            "buffers; write anything else in the recipe's export()."
        )
    return {n: first[id(t)] for n, t in tensors if first.setdefault(id(t), n) != n}


def slots_of(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """List every attribute that holds a parameter, as (first name, module, attribute name)."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [
        (names[id(parameter)], module, key)
        for module in model.modules()
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
