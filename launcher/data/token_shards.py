"""`TokenShards`: files of token ids, as a data set of windows."""

import bisect
import glob
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from launcher.base.errors import Refusal
from launcher.data.files import note_token_files

Pattern = str | os.PathLike[str]

_NPY_MAGIC = b"\x93NUMPY"
# llm.c and modded-nanogpt begin a file with 256 int32, of which the first says the tokens' type.
_LLMC_TYPES, _LLMC_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024
_PROBED_TOKENS = 256


class _TokenFile(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    start: int  # of the first token, in bytes
    tokens: int

    def read(self, first: int, count: int) -> Any:
        offset = self.start + first * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=offset)


class TokenShards(Dataset[Tensor]):
    """The windows of `length` tokens in `.npy` or raw `.bin` files, each as a tensor of int64.

    `pattern` is a path or a glob, or several. `dtype` is that of the files which do not say theirs.
    Each window shares its first `overlap` tokens with the one before. None spans two files, so a
    file's last tokens are left out if they fill no window.

    Only the window that is asked for is read. The files are not mapped into memory, since the pages
    of a map count as the rank's own, towards its limit.
    """

    def __init__(
        self,
        pattern: Pattern | Sequence[Pattern],
        length: int,
        dtype: Any = None,
        *,
        overlap: int = 0,
    ) -> None:
        if not 0 <= overlap < length:
            raise Refusal(
                f"TokenShards has the length {length} and the overlap {overlap}.\n"
                "Give a length of at least 1, and an overlap from 0 to one less than that."
            )
        patterns = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
        paths = list(dict.fromkeys(path for each in patterns for path in _matching(each)))
        self.length, self._stride = length, length - overlap
        self._files = [_opened(path, dtype) for path in paths]
        counts = (max(0, (file.tokens - overlap) // self._stride) for file in self._files)
        self._starts = [0, *itertools.accumulate(counts)]  # the index of each file's first window
        if not self._starts[-1]:
            raise Refusal(
                f"no file of {', '.join(map(str, patterns))} has {length} tokens.\n"
                "Use shorter windows."
            )
        note_token_files(paths)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tensor:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        file = self._files[number]
        tokens = file.read((index - self._starts[number]) * self._stride, self.length)
        if len(tokens) < self.length:
            raise OSError(f"{file.path} has become shorter since it was opened")
        return torch.from_numpy(tokens.astype(np.int64))


def _matching(pattern: Pattern) -> list[Path]:
    path = Path(pattern).expanduser().absolute()
    found = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := [each for each in found if each.is_file()]:
        return files
    raise Refusal(
        f"{pattern} matches no file, from {Path.cwd()}.\nGive a glob such as 'tokens/*.npy'."
    )


def _opened(path: Path, given: Any) -> _TokenFile:
    with path.open("rb") as file:
        head = file.read(len(_NPY_MAGIC))
    if head == _NPY_MAGIC:
        return _opened_npy(path)
    known = _LLMC_TYPES.get(int.from_bytes(head[:4], "little"))
    dtype, start = (np.dtype(known), _LLMC_HEADER_BYTES) if known else (_raw_type(path, given), 0)
    tokens, rest = divmod(path.stat().st_size - start, dtype.itemsize)
    if rest:
        raise Refusal(
            f"{path} does not hold a whole number of {dtype} tokens.\n"
            "Check the dtype, and that the file is not cut short."
        )
    opened = _TokenFile(path, dtype, start, tokens)
    if dtype.itemsize == 2 and tokens >= _PROBED_TOKENS:
        low, high = opened.read(0, _PROBED_TOKENS).reshape(-1, 2).T
        if 0 <= high.min() <= high.max() < 4 < len(set(low)) // 4:
            raise Refusal(
                f"read as {dtype}, every second token of {path} is nearly 0, which is how tokens "
                "of 32 bits look.\nGive the dtype uint32."
            )
    return opened


def _opened_npy(path: Path) -> _TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise Refusal(f"{path} cannot be read ({error}).\nSave or copy it again.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        found = "is in Fortran's order" if array.dtype.kind in "iu" else f"holds {array.dtype}"
        raise Refusal(f"{path} {found}.\nSave the tokens as one row of integers.")
    return _TokenFile(path, array.dtype, array.offset, array.size)


def _raw_type(path: Path, given: Any) -> np.dtype[Any]:
    name = str(given).removeprefix("torch.") if isinstance(given, str | torch.dtype) else given
    try:
        dtype = None if given is None else np.dtype(name)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        found = "no dtype is given" if given is None else f"{given} is no type of integers"
        raise Refusal(
            f"{path} does not say what type its tokens have, and {found}.\nGive the one that it "
            "was written with: uint16 for most vocabularies of up to 65,536, or else uint32."
        )
    return dtype
