"""A model's buffers, which engines would cast, let drift apart, and update on skipped steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from launcher.distributed.torch_internals import buffer_slots, is_persistent
from launcher.distributed.world import World

Snapshot = dict[str, Tensor | None]


class Slot(NamedTuple):
    """Where a buffer is kept. A forward pass may put another tensor there."""

    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor | None:
        return buffer_slots(self.module).get(self.key)

    @property
    def is_persistent(self) -> bool:
        return is_persistent(self.module, self.key)

    def put(self, tensor: Tensor | None) -> None:
        buffer_slots(self.module)[self.key] = tensor


class Buffers:
    """Keeps a model's buffers in their own dtypes and equal on all ranks, late ones included."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._dictionaries = [buffer_slots(module) for module in model.modules()]
        self.slots = _slots_of(model)
        self._built = {name: tensor.shape for name, tensor in self.persistent().items()}
        self._count = sum(map(len, self._dictionaries))

    def persistent(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint holds, as they are now."""
        return _persistent(_slots_of(self._model))

    def persistent_in(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """The same, as they were."""
        return {n: t for n, t in snapshot.items() if t is not None and self.slots[n].is_persistent}

    def late(self, persistent: dict[str, Tensor]) -> list[str]:
        """Those of them that training has made, or has given another shape."""
        return [name for name, t in persistent.items() if self._built.get(name) != t.shape]

    def has_grown(self) -> bool:
        """Whether a buffer has been registered that `adopt` has yet to see."""
        return sum(map(len, self._dictionaries)) != self._count

    def adopt(self, world: World, source: int) -> None:
        """Take charge of new buffers, as rank `source` has them. All ranks must call it."""
        found = _persistent(_slots_of(self._model))
        new = {name: tensor.cpu() for name, tensor in found.items() if name not in self.slots}
        for name, tensor in world.broadcast(new, source).items():
            if world.rank != source:
                register(self._model, name, tensor.to(world.device))
        self.slots = _slots_of(self._model)
        self._count = sum(map(len, self._dictionaries))

    @contextmanager
    def kept(self, place: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Undo whatever is done to the buffers meanwhile, and put each where `place` says."""
        kept = [(s, id(t), t.detach()) for s in self.slots.values() if (t := s.tensor) is not None]
        yield
        placed = {identity: place(tensor) for _, identity, tensor in kept}
        for slot, identity, _ in kept:
            slot.put(placed[identity])

    def snapshot(self) -> Snapshot:
        tensors = ((name, slot.tensor) for name, slot in self.slots.items())
        return {name: None if t is None else t.detach().clone() for name, t in tensors}

    def restore(self, snapshot: Snapshot) -> None:
        for name, old in snapshot.items():
            now = self.slots[name].tensor
            if now is None or old is None or (now.shape, now.dtype) != (old.shape, old.dtype):
                self.slots[name].put(old)
            else:
                with torch.no_grad():
                    now.copy_(old)

    def changed_since(self, snapshot: Snapshot) -> list[str]:
        """The buffers that had values, and now have others of the same shape."""
        pairs = ((name, old, self.slots[name].tensor) for name, old in snapshot.items())
        return [
            name
            for name, old, now in pairs
            if old is not None and now is not None and old.shape == now.shape
            if not torch.allclose(old, now.to(old.dtype), rtol=0, atol=0, equal_nan=True)
        ]

    def share(self, world: World, source: int) -> None:
        if world.size > 1:
            world.overwrite(list(_persistent(self.slots).values()), source)


def register(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Give a model a persistent buffer under a dotted name, whether or not it has one."""
    path, _, key = name.rpartition(".")
    model.get_submodule(path).register_buffer(key, tensor)


def _slots_of(model: nn.Module) -> dict[str, Slot]:
    return {
        f"{prefix}.{key}".lstrip("."): Slot(module, key)
        for prefix, module in model.named_modules()
        for key in buffer_slots(module)
    }


def _persistent(slots: dict[str, Slot]) -> dict[str, Tensor]:
    tensors = ((name, slot.tensor) for name, slot in slots.items() if slot.is_persistent)
    return {name: tensor for name, tensor in tensors if tensor is not None}
