"""A place for what `Recipe.prepare` makes, shared between runs. Recipes may use this."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

__all__ = ["cache_root", "cached"]


def cached(name: str, inputs: list[object], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills from `inputs`. It is built once, and appears whole.

    A `Path` among the inputs stands for that file as it is now.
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
    """The folder that has all that is cached."""
    if chosen := os.environ.get("LAUNCHER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "launcher"
