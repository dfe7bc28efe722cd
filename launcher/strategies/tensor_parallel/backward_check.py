"""Check that the ranks of a tensor-parallel group agree on the loss and on unsplit gradients.

They all compute the unsplit part of the model. A plan can give the right forward pass and a wrong
gradient, which only a real step shows, so `TensorParallelGroup` calls this during training.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from launcher.base.errors import Failure, some
from launcher.distributed.world import World
from launcher.strategies.tensor_parallel.plan import GRAD_ALLREDUCE, PLAN_KEY

_UNEQUAL_LOSS = 1e-6
_UNEQUAL_GRADIENT = 1e-2  # a GPU's sums in the backward pass differ from run to run, by far less
_EQUAL_GRADIENT = 1e-5


def check_backward(
    group: World,
    world: World,
    losses: Sequence[Tensor],
    gradients: Mapping[str, Tensor],
    all_reduced: Collection[str],
) -> None:
    """Raise `Failure` if the group's losses or `gradients` contradict the plan.

    `gradients` are those of the unsplit parameters. They must be equal across the group, except for
    those in `all_reduced`, which must differ. All ranks must call it.
    """
    unequal, equal = [], []
    for name, gradient in gradients.items():
        deviation = _relative_deviation(gradient, group)
        unequal += [name] * bool(name not in all_reduced and deviation > _UNEQUAL_GRADIENT)
        equal += [name] * bool(name in all_reduced and deviation < _EQUAL_GRADIENT)
    has_unequal_loss = bool(_relative_deviation(torch.stack(list(losses)), group) > _UNEQUAL_LOSS)
    found = list(zip(*world.gather((unequal, equal, has_unequal_loss)), strict=True))
    last_first = list(reversed(list(gradients)))
    unequal, equal = ([n for n in last_first if any(n in own for own in f)] for f in found[:2])
    if any(found[2]):
        raise Failure(
            "the ranks that split a block compute different losses, so a term reads split "
            "activations, or they are given different samples.\nCompute it from what a rowwise "
            f"layer gives, or leave the layers that it reads out of {PLAN_KEY}."
        )
    if unequal:
        raise Failure(
            f"the ranks that split a block give {some(unequal, 3)} different gradients: a whole "
            "weight acts on split activations, and each rank sees only its part of the effect.\n"
            f"In {PLAN_KEY}, make it colwise if it is a layer that feeds them, or "
            f"{GRAD_ALLREDUCE} if it scales or normalises them."
        )
    if equal:
        raise Failure(
            f"{some(equal, 3)} are marked {GRAD_ALLREDUCE}, but each rank has their whole "
            f"gradient, so the sum would be {group.size} times too large.\n"
            f"Leave them out of {PLAN_KEY}."
        )


def _relative_deviation(tensor: Tensor, group: World) -> Tensor:
    """This rank's distance from the group's mean, relative to that mean. NaN if both are zero."""
    own = tensor.to(group.device, torch.float32)
    mean = group.sum(own.clone()) / group.size
    deviation: Tensor = (own - mean).norm() / mean.norm()
    return deviation
