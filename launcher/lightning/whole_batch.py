"""The `outputs` and the `batch` of `on_train_batch_end`, joined from a batch's parts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.distributed.world import World
from launcher.training.evaluation.predictions import join

OUTPUTS, BATCH = 0, 1  # their places among the hook's arguments


class Part(NamedTuple):
    """One call of `training_step`. What no hook uses is None."""

    outputs: Any
    batch: Any
    samples: int
    weight: float


class Unavailable:
    """Stands for an argument that cannot be had. Any use of it raises."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Failure(f"{self._problem}.\nDo that in training_step().")

    __getattr__ = __getitem__ = __iter__ = __len__ = __float__ = _refuse


def whole_arguments(local: Sequence[Part], world: World) -> tuple[Any, Any]:
    """All ranks must call it. A single number among the outputs is taken for a mean."""
    parts = list(local)
    if world.size > 1:
        everyone = world.gather(map_tensors(Tensor.cpu, parts))
        parts = map_tensors(lambda t: t.to(world.device), [p for own in everyone for p in own])
    if len(parts) == 1:
        return parts[0].outputs, parts[0].batch
    keys = parts[0].outputs if parts and parts[0].outputs else ()
    outputs = {
        key: _joined(f"outputs[{key!r}]", [p.outputs[key] for p in parts], parts) for key in keys
    }
    return outputs, _joined("batch", [part.batch for part in parts], parts)


def _joined(name: str, values: list[Any], parts: list[Part]) -> Any:
    if not values or values[0] is None:
        return None
    first = values[0]
    is_scalar = isinstance(first, Tensor) and not first.ndim and first.is_floating_point()
    if is_scalar or isinstance(first, float):
        total = sum(part.weight for part in parts)
        return sum(v * (part.weight / total) for v, part in zip(values, parts, strict=True))
    try:
        return join(values, [part.samples for part in parts])
    except Failure:
        return Unavailable(
            f"on_train_batch_end() uses its {name}, whose parts from the ranks and micro-batches "
            "do not join into one"
        )


def detached(outputs: Any) -> Mapping[str, Any]:
    """What Lightning gives a hook, for what `training_step` has returned."""
    named = outputs if isinstance(outputs, Mapping) else {"loss": outputs}
    result: Mapping[str, Any] = map_tensors(Tensor.detach, dict(named))
    return result
