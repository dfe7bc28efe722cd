"""A disk cache that runs share, for what `Recipe.prepare` makes, such as tokenised text."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

__all__ = ["cache_root", "cached"]


def cached(name: str, inputs: list[object], build: Callable[[Path], None]) -> Path:
    """Return the folder for `name` and `inputs`, and have `build` fill it if it does not exist.

    The folder appears atomically. A `Path` among the inputs is identified by its size and
    modification time too.
    """
    digest = hashlib.sha256(repr([_identity(item) for item in inputs]).encode()).hexdigest()
    folder = cache_root() / f"{name}-{digest[:20]}"
    if folder.is_dir():
        return folder
    staging = folder.with_name(f".draft-{uuid.uuid4().hex}")
    staging.mkdir(
        parents=True
    )  # by the umask, unlike `mkdtemp`, so that a group can share the cache
    try:
        build(staging)
        try:
            staging.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another job of the sweep was quicker
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _identity(item: object) -> object:
    if not isinstance(item, Path):
        return item
    status = item.stat()
    return str(item.resolve()), status.st_size, status.st_mtime_ns


def cache_root() -> Path:
    """The cache's folder: $LAUNCHER_CACHE, or else launcher/ in the user's cache folder."""
    if chosen := os.environ.get("LAUNCHER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "launcher"
