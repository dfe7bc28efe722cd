"""Find checkpoints and tell whether they are whole. Nothing here imports torch."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal, too_new
from launcher.base.files import write_text

FORMAT = 2  # the newest. A checkpoint that needs nothing of it says 1, which every release reads.
NAME = "manifest.json"
Manifest = dict[str, Any]


class Damaged(Exception):
    """A checkpoint's file is missing, cut short or altered. The message names it."""


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def newest_first(parent: Path) -> list[Path]:
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def candidates(key: str, name: str) -> list[Path]:
    """The checkpoints that a path means, newest first: it may be one, or a run that has some."""
    path = Path(name).expanduser().absolute()
    if (path / NAME).exists() or any(path.glob("rank-*.safetensors")):
        return [path]
    if found := newest_first(path / "checkpoints") or newest_first(path):
        return found
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise Refusal(
        f"{key}={name} {problem}.\nGive a run's folder, or one of its checkpoints/step-*."
    )


def write(folder: Path, manifest: Manifest) -> None:
    body = {"format": 1, **manifest}
    write_text(folder / NAME, json.dumps({**body, "sha256": _digest(body)}, allow_nan=False) + "\n")


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        recorded, version = manifest.pop("sha256"), manifest["format"]
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is cut short or is not a manifest") from None
    # Before the checksum, which a later format may compute differently.
    if isinstance(version, int) and version > FORMAT:
        raise too_new(folder, version, FORMAT)
    if recorded != _digest(manifest):
        raise Damaged(f"{path} has been altered")
    return manifest


def verify(path: Path, expected: dict[str, Any], beat: Callable[[], None]) -> None:
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    if (size := path.stat().st_size) != expected["bytes"]:
        raise Damaged(f"{path} has {size} bytes instead of {expected['bytes']}")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
            beat()
    if digest.hexdigest() != expected["sha256"]:
        raise Damaged(f"{path} has been altered: its checksum differs")


def _digest(manifest: Manifest) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
