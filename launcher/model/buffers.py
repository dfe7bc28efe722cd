"""A model's buffers, which engines would cast, let drift apart, and update on skipped steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from launcher.distributed.torch_internals.modules import buffer_slots, is_persistent
from launcher.distributed.torch_internals.tensors import is_unwritten, lazy_clone
from launcher.distributed.world import World

BufferSnapshot = dict[str, Tensor | None]
_LARGE_BYTES = 1 << 18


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


class _Constant(NamedTuple):
    """A large buffer that nothing has written to so far, and a copy that costs no memory."""

    slot: Slot
    tensor: Tensor
    copy: Tensor

    def holds(self) -> bool:
        return self.slot.tensor is self.tensor and is_unwritten(self.tensor)


class Buffers:
    """Keeps a model's buffers in their own dtypes and equal on all ranks, late ones included.

    That takes a copy and a broadcast on each step, which constants such as masks are spared.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._dictionaries = [buffer_slots(module) for module in model.modules()]
        self.slots = _slots_of(model)
        self._built = {name: tensor.shape for name, tensor in self.persistent().items()}
        self._count = sum(map(len, self._dictionaries))
        self._constants: dict[str, _Constant] = {}
        self._source = 0  # the rank whose buffers counted in the last update

    def presume_constants(self, world: World) -> None:
        """Take each large buffer for a constant until it is written to. All ranks must call it.

        A copy-on-write flag belongs to the memory, so it shows a write by any route, `.data` too.
        """
        found = {
            name: _Constant(slot, tensor, copy)
            for name, slot in self.slots.items()
            if (tensor := slot.tensor) is not None
            if tensor.numel() * tensor.element_size() >= _LARGE_BYTES
            if (copy := lazy_clone(tensor)) is not None
        }
        everywhere = set(found).intersection(*world.gather(list(found)))
        self._constants = {name: found[name] for name in everywhere}

    def catch_up(self, world: World) -> None:
        """Share the constants that some rank has written to after all. All ranks must call it."""
        if not self._constants:
            return
        broken = [name for name, constant in self._constants.items() if not constant.holds()]
        written = {name for names in world.gather(broken) for name in names}
        for name in written:
            self._constants.pop(name, None)
        world.overwrite(
            [t for n, t in _persistent(self.slots).items() if n in written], self._source
        )

    def persistent(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint holds, as they are now."""
        return _persistent(_slots_of(self._model))

    def to_save(self, world: World) -> dict[str, Tensor]:
        """The same, once all ranks have them. Saving a constant itself would count as a write."""
        self.catch_up(world)
        copies = {name: constant.copy for name, constant in self._constants.items()}
        return {name: copies.get(name, tensor) for name, tensor in self.persistent().items()}

    def persistent_in(self, snapshot: BufferSnapshot) -> dict[str, Tensor]:
        """The same, as they were."""
        return {n: t for n, t in snapshot.items() if t is not None and self.slots[n].is_persistent}

    def late(self, persistent: dict[str, Tensor]) -> list[str]:
        """Those of them that training has made, or has given another shape."""
        return [name for name, t in persistent.items() if self._built.get(name) != t.shape]

    def has_unsynced_changes(self) -> bool:
        """Whether there is a new buffer for `adopt`, or a written constant for `catch_up`."""
        has_grown = sum(map(len, self._dictionaries)) != self._count
        return has_grown or not all(map(_Constant.holds, self._constants.values()))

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

    def snapshot(self) -> BufferSnapshot:
        return {name: self._copy_of(name) for name in self.slots}

    def _copy_of(self, name: str) -> Tensor | None:
        if (constant := self._constants.get(name)) and constant.holds():
            return constant.copy
        tensor = self.slots[name].tensor
        return None if tensor is None else tensor.detach().clone()

    def _maybe_changed(self, snapshot: BufferSnapshot) -> Iterator[tuple[str, Tensor | None]]:
        for name, old in snapshot.items():
            if not ((constant := self._constants.get(name)) and constant.holds()):
                yield name, old

    def restore(self, snapshot: BufferSnapshot) -> None:
        for name, old in self._maybe_changed(snapshot):
            now = self.slots[name].tensor
            if now is None or old is None or (now.shape, now.dtype) != (old.shape, old.dtype):
                self.slots[name].put(None if old is None else old.clone())
            else:
                with torch.no_grad():
                    now.copy_(old)

    def forget_new(self) -> None:
        """Remove the buffers that have been registered since the last `adopt`."""
        if sum(map(len, self._dictionaries)) != self._count:
            for name, slot in _slots_of(self._model).items():
                if name not in self.slots:
                    del buffer_slots(slot.module)[slot.key]

    def changed_since(self, snapshot: BufferSnapshot) -> list[str]:
        """The buffers that had values, and now have others of the same shape."""
        pairs = (
            (name, old, self.slots[name].tensor) for name, old in self._maybe_changed(snapshot)
        )
        return [
            name
            for name, old, now in pairs
            if old is not None and now is not None and old.shape == now.shape
            if not torch.allclose(old, now.to(old.dtype), rtol=0, atol=0, equal_nan=True)
        ]

    def share(self, world: World, source: int) -> None:
        """After an update's passes: give every rank the buffers of rank `source`."""
        self._source = source
        if world.size > 1:
            buffers = _persistent(self.slots).items()
            world.overwrite([t for name, t in buffers if name not in self._constants], source)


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
