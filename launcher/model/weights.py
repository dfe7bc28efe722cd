"""Produce a model's initial weights apart from the model, so that no engine rounds them first."""

import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from launcher.base.errors import Refusal, some
from launcher.data.seeding import derive, seed_host
from launcher.distributed.torch_internals.modules import without_weak_references
from launcher.distributed.torch_internals.tensors import version
from launcher.model.blocks import children_first, inner_first
from launcher.recipe import Recipe

BlocksOf = Callable[[nn.Module], Iterable[nn.Module]]


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def take_initial_values(
    recipe: Recipe,
    model: nn.Module,
    seed: int,
    dtype: torch.dtype | None,
    blocks_of: BlocksOf | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Return an iterator over initial values, to load once the strategy has wrapped the model.

    Parameters on the meta device get uninitialised memory of `dtype`, which costs nothing until it
    is written. Their values are produced lazily by the recipe's `init_weights`, one block at a
    time. Without a `dtype` they keep their own, and without `blocks_of` the blocks are the
    recipe's.
    """
    tensors = named_tensors(model)
    ready = {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
    skeleton = copy.deepcopy(model) if len(ready) < len(tensors) else None
    with without_weak_references(model):
        for tensor in (tensor for tensor in tensors.values() if tensor.is_meta):
            is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            own = dtype if dtype and is_weight else tensor.dtype
            _swap_data(tensor, torch.empty(tensor.shape, dtype=own))

    def values() -> Iterator[tuple[str, Tensor]]:
        while ready:
            yield ready.popitem()
        if skeleton is not None:
            yield from _initialise(recipe, skeleton, seed, blocks_of or recipe.blocks)

    return values()


def _initialise(
    recipe: Recipe, skeleton: nn.Module, seed: int, blocks_of: BlocksOf
) -> Iterator[tuple[str, Tensor]]:
    """Materialise, initialise, yield and free a meta-device copy of the model, block by block."""
    pending = {name: t for name, t in named_tensors(skeleton).items() if t.is_meta}
    everything = dict(pending)
    modules = children_first(skeleton)
    for unit in [*inner_first(skeleton, blocks_of(skeleton)), skeleton]:
        inside, held = set(unit.modules()), {id(t) for t in named_tensors(unit).values()}
        tensors = {name: pending.pop(name) for name in list(pending) if id(pending[name]) in held}
        with without_weak_references(unit):
            for tensor in tensors.values():
                blank = torch.nan if tensor.is_floating_point() else 0
                _swap_data(tensor, torch.full(tensor.shape, blank, dtype=tensor.dtype))
        elsewhere = {name: t for name, t in everything.items() if name not in tensors}
        for name, module in modules:
            if module in inside:
                seed_host(derive(seed, "init_weights", name))
                _initialise_module(recipe.init_weights, name, module, elsewhere)
        modules = [(name, module) for name, module in modules if module not in inside]

        made = named_tensors(skeleton)  # the recipe may have assigned new tensors
        if unset := [name for name in tensors if made[name].is_meta or made[name].isnan().any()]:
            raise Refusal(
                f"{some(unset)} were built on the meta device, and nothing gave them values.\n"
                "Fill them in the recipe's init_weights(module)."
            )
        for name in tensors:
            yield name, made[name].detach()
            made[name].data = torch.empty(0, dtype=made[name].dtype)


def _initialise_module(
    initialise: Callable[[nn.Module], None],
    name: str,
    module: nn.Module,
    not_in_memory: dict[str, Tensor],
) -> None:
    """Call `init_weights` on a module, and refuse writes to tensors that are not materialised."""
    own = {id(tensor) for tensor in module.parameters(recurse=False)}  # those are tied weights
    below = {id(tensor) for tensor in module.parameters()} - own
    versions = {
        key: version(tensor) for key, tensor in not_in_memory.items() if id(tensor) in below
    }
    with torch.no_grad():
        initialise(module)
    if touched := [
        key for key, before in versions.items() if version(not_in_memory[key]) != before
    ]:
        raise Refusal(
            f"init_weights({name or 'the model'}) wrote to {some(touched)}, in a block that is "
            "not in memory then.\nInitialise those when init_weights is given their own block."
        )


def _swap_data(tensor: Tensor, data: Tensor) -> None:
    """Replace a tensor's data and device in place, so that tied weights stay tied."""
    if isinstance(tensor, nn.Parameter):
        data = nn.Parameter(data, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, data)
