"""Read a file of `torch.save`, such as Lightning's `.ckpt`, without running any code that it names.

`weights_only=True` rejects a whole file for one unknown class, and Lightning's files have many:
`save_hyperparameters` pickles configs, partials and modules. Here a name that is not one of torch's
ways to build a tensor is never imported. It stands for a class that ignores all it is given.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.base.errors import Refusal, some
from launcher.checkpoints.manifest import Manifest
from launcher.checkpoints.reader import Reader
from launcher.distributed.torch_internals.tensors import TENSOR_BUILDERS


def is_named(name: str) -> bool:
    """Whether a file's name says that `torch.save` has written it."""
    return name.lower().endswith((".ckpt", ".pt", ".pth", ".pth.tar", ".bin", ".pkl"))


class Unread:
    """Stands for an object whose class or function was not imported."""

    def __new__(cls, *_: Any, **__: Any) -> "Unread":
        return super().__new__(cls)

    def _ignore(self, *_: Any, **__: Any) -> None: ...

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


def has_unread(value: Any) -> bool:
    members = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return any(map(has_unread, members))
    return isinstance(value, Unread)


class _NumpyType(Unread):
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code


def _numpy_scalar(kind: _NumpyType, data: bytes) -> Any:
    """A Python number, for the likes of `np.mean`'s results."""
    return np.frombuffer(data, kind.code).item() if kind.code[0] in "biuf" else Unread()


_BUILDERS: dict[tuple[str, str], Any] = {
    **TENSOR_BUILDERS,
    ("numpy", "dtype"): _NumpyType,
    ("numpy.core.multiarray", "scalar"): _numpy_scalar,
    ("numpy._core.multiarray", "scalar"): _numpy_scalar,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # as `bytes` are pickled
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get((module, name)):
            return lambda *arguments: builder(*arguments)  # a file may set its attributes
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Unread", (Unread,), {})


def load_torch_file(path: Path) -> dict[Any, Any]:
    """The file's dictionary. Its tensors are mapped into memory, and so are read only when used."""
    fix = "Copy it again or, if torch wrote it before its version 1.6, load and save it anew."
    if not zipfile.is_zipfile(path):
        raise Refusal(f"{path} is not a whole file of torch.save.\n{fix}")
    with zipfile.ZipFile(path) as archive:  # torch.load would hand such a file to torch.jit.load
        if any(name.endswith("constants.pkl") for name in archive.namelist()):
            raise Refusal(f"{path} is TorchScript, which is code.\nSave its state_dict() instead.")
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        contents = torch.load(path, "cpu", module, weights_only=False, mmap=True)
    except Exception as error:  # unpickling may raise any kind
        raise Refusal(f"{path} cannot be read ({error!r}).\n{fix}") from None
    if not isinstance(contents, dict):
        raise Refusal(
            f"{path} holds a pickled object, whose code is not run.\nSave its state_dict() instead."
        )
    return contents


def weights_in(path: Path, contents: Mapping[Any, Any]) -> dict[str, Tensor]:
    """The model's `state_dict`: the file's whole contents, or what it has under a usual key."""
    found = (contents.get(key) for key in ("state_dict", "model_state_dict", "model"))
    state = next((each for each in found if isinstance(each, dict)), contents)
    if not (weights := {name: t for name, t in state.items() if isinstance(t, Tensor)}):
        raise Refusal(
            f"{path} has no weights, among {some(map(str, state))}.\n"
            'Save the state_dict() alone, or under the key "state_dict".'
        )
    return weights


class TensorReader(Reader):
    """Presents tensors that are at hand, by their keys, as a checkpoint with these `values`."""

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Tensor],
        values: Manifest,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        described = {
            key: {
                "shape": list(tensor.shape),
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "pieces": [{"file": path.name, "start": 0, "size": tensor.numel()}],
            }
            for key, tensor in tensors.items()
        }
        super().__init__(path, {"aliases": {}, **values, "tensors": described}, heartbeat)
        self._held = tensors

    def _tensor(self, file: str, key: str) -> Tensor:
        return self._held[key].detach()


def read_weights(path: Path, heartbeat: Callable[[], None]) -> Reader:
    weights = weights_in(path, load_torch_file(path))
    return TensorReader(path, {f"weights/{n}": t for n, t in weights.items()}, {}, heartbeat)
