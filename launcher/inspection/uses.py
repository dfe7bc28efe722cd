"""Watch each torch call that is given a parameter. That is slow, so only some passes have it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from launcher.base.callers import is_caller_mentioning, is_engine_calling, users_line
from launcher.base.errors import Failure
from launcher.base.nested import flat_tensors
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.model.operations import makes_alias, read_tensors, reads_shape
from launcher.strategies import Strategy

_TRUE_SHAPE = ("ds_numel", "ds_shape")  # which code such as PEFT's reads of an emptied weight


class _Uses(TorchFunctionMode):
    """A mode that knows the parameters, and tensors that come from them, by name."""

    def __init__(self, strategy: Strategy) -> None:
        super().__init__()
        self.strategy = strategy
        # The tensors are held too, so that no other can get their ids.
        self.known = {id(tensor): (name, tensor) for name, tensor in strategy.visible_parameters()}

    def name_of(self, tensor: Tensor) -> str | None:
        return self.known.get(id(tensor), (None,))[0]


class ParameterAccessMode(_Uses):
    """Tells `before_use` of each parameter whose values a call is about to read or write."""

    def __init__(self, strategy: Strategy, before_use: Callable[[list[str]], None]) -> None:
        super().__init__(strategy)
        self.before_use = before_use

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = read_tensors(func, args, kwargs or {})
        self.before_use([name for tensor in tensors if (name := self.name_of(tensor))])
        return func(*args, **kwargs or {})


class ShardedUseCheck(_Uses):
    """Raises on a use of a weight that is sharded at that moment, which would be wrong."""

    def __init__(self, strategy: Strategy, shapes: Mapping[str, list[int]], fix: str) -> None:
        super().__init__(strategy)
        self.shapes = shapes
        self.fix = fix

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            sharded = self._sharded_inputs(func, args, kwargs)
        if not sharded or is_engine_calling():
            return func(*args, **kwargs)
        name = next(filter(None, map(self.name_of, sharded)), "a view of a weight")
        # A DTensor knows that it is a shard, so arithmetic is right while it gives DTensors.
        if not (makes_alias(func) or all(map(is_dtensor, sharded))):
            raise self._failure(name)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            raise self._failure(name) from error
        outputs = flat_tensors(result)
        is_sharded = all(map(is_dtensor, outputs)) and (outputs or result is None)
        if not (makes_alias(func) or is_sharded):
            raise self._failure(name)
        self.known |= {id(output): (name, output) for output in outputs}
        return result

    def _sharded_inputs(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Tensor]:
        if reads_shape(func):  # an engine may leave an empty tensor in a sharded weight's place
            name = self.name_of(args[0])
            is_emptied = name and self._is_emptied(args[0], name)
            return [args[0]] if is_emptied and not is_caller_mentioning(_TRUE_SHAPE) else []
        return [
            tensor
            for tensor in read_tensors(func, args, kwargs)
            if self.strategy.is_at_rest(tensor)
            or ((name := self.name_of(tensor)) and self._is_emptied(tensor, name))
        ]

    def _is_emptied(self, tensor: Tensor, name: str) -> bool:
        return tensor.shape == (0,) and 0 not in self.shapes[name]

    def _failure(self, name: str) -> Failure:
        return Failure(
            f"{name} is used outside the call of its own module{users_line()}, where each rank "
            f"holds only a part of it.\n{self.fix}"
        )
