"""A model's buffers, which engines would cast, let drift apart, and update on skipped steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from launcher.distributed.torch_internals import buffer_slots, is_persistent
from launcher.distributed.world import World

Snapshot = list[Tensor | None]


class Buffers:
    """Keeps a model's buffers in their own dtypes, and equal on all ranks."""

    def __init__(self, model: nn.Module) -> None:
        # A buffer is found by its module and key, since a forward pass may assign a new tensor.
        self._slots = [(module, key) for module in model.modules() for key in buffer_slots(module)]
        self._persistent = {
            f"{prefix}.{key}".lstrip("."): (module, key)
            for prefix, module in model.named_modules()
            for key in buffer_slots(module)
            if is_persistent(module, key)
        }

    def persistent(self) -> dict[str, Tensor]:
        found = {
            name: buffer_slots(module)[key] for name, (module, key) in self._persistent.items()
        }
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _current(self) -> Snapshot:
        return [buffer_slots(module)[key] for module, key in self._slots]

    @contextmanager
    def kept(self, place: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Undo whatever is done to the buffers meanwhile, and put each where `place` says."""
        kept = [None if t is None else (id(t), t.detach()) for t in self._current()]
        yield
        placed = {identity: place(tensor) for identity, tensor in filter(None, kept)}
        for (module, key), entry in zip(self._slots, kept, strict=True):
            buffer_slots(module)[key] = placed[entry[0]] if entry else None

    def snapshot(self) -> Snapshot:
        return [None if tensor is None else tensor.detach().clone() for tensor in self._current()]

    def restore(self, snapshot: Snapshot) -> None:
        for (module, key), old in zip(self._slots, snapshot, strict=True):
            now = buffer_slots(module)[key]
            if now is None or old is None or (now.shape, now.dtype) != (old.shape, old.dtype):
                buffer_slots(module)[key] = old
            else:
                with torch.no_grad():
                    now.copy_(old)

    def share(self, world: World, source: int) -> None:
        if world.size > 1:
            world.overwrite(list(self.persistent().values()), source)
