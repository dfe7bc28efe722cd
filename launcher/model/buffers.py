"""A model's buffers, which engines would cast, let drift apart, and update on skipped steps."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from launcher.distributed.world import World

Snapshot = list[Tensor | None]


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        # By place, since a module may assign a new tensor to a buffer in its forward pass.
        self._places = [(module, key) for module in model.modules() for key in module._buffers]
        self._persistent = {
            f"{prefix}.{key}".lstrip("."): (module, key)
            for prefix, module in model.named_modules()
            for key in module._buffers
            if key not in module._non_persistent_buffers_set
        }

    def persistent(self) -> dict[str, Tensor]:
        found = {name: module._buffers[key] for name, (module, key) in self._persistent.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _current(self) -> Snapshot:
        return [module._buffers[key] for module, key in self._places]

    def keep(self) -> Callable[[Callable[[Tensor], Tensor]], None]:
        """Call before an engine wraps the model, and call the result after, to undo its casts."""
        kept = [None if t is None else (id(t), t.detach()) for t in self._current()]

        def put_back(place: Callable[[Tensor], Tensor]) -> None:
            placed = {identity: place(tensor) for identity, tensor in filter(None, kept)}
            for (module, key), entry in zip(self._places, kept, strict=True):
                module._buffers[key] = placed[entry[0]] if entry else None

        return put_back

    def snapshot(self) -> Snapshot:
        return [None if tensor is None else tensor.detach().clone() for tensor in self._current()]

    def restore(self, snapshot: Snapshot) -> None:
        for (module, key), old in zip(self._places, snapshot, strict=True):
            now = module._buffers[key]
            if now is None or old is None or (now.shape, now.dtype) != (old.shape, old.dtype):
                module._buffers[key] = old
            else:
                with torch.no_grad():
                    now.copy_(old)

    def share(self, world: World, source: int) -> None:
        if world.size > 1:
            world.overwrite(list(self.persistent().values()), source)
