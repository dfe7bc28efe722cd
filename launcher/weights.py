"""For recipes whose model does not fit in host memory: read and write weights tensor by tensor."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.base.errors import Refusal
from launcher.checkpoints.tensorfile import Entry, write_model

__all__ = ["WeightFiles", "from_files", "write_weights"]

Method = TypeVar("Method", bound=Callable[..., Any])
_MARK = "__launcher_from_files__"


class WeightFiles(Mapping[str, Tensor]):
    """A lazy mapping over a folder's model.safetensors, or over the files that its index lists."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / "model.safetensors"]
        if not paths[0].exists():
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            paths = [folder / name for name in sorted(set(index["weight_map"].values()))]
        self._paths = {name: path for path in paths for name in _opened(path).keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        # Opened each time, since mapped pages count as the process's until their file is closed.
        tensor: Tensor = _opened(self._paths[name]).get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise Refusal(
            f"{path} is not a whole safetensors file ({error}).\nCopy or download it again."
        ) from None


def write_weights(folder: Path, like: Mapping[str, Tensor], read: Callable[[str], Tensor]) -> None:
    """Write the files that `WeightFiles` reads, asking `read` for each tensor in turn.

    `like` gives the names, shapes and dtypes. Its tensors may be on the meta device.
    """

    def parts(name: str) -> list[Tensor]:
        return [read(name)]

    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder, {n: Entry(t.dtype, t.shape, partial(parts, n)) for n, t in like.items()})


def from_files(export: Method) -> Method:
    """Mark a recipe's `export` to be given the run's `WeightFiles` in place of a whole model."""
    setattr(export, _MARK, True)
    return export


def is_from_files(export: Callable[..., Any]) -> bool:
    return hasattr(export, _MARK)
