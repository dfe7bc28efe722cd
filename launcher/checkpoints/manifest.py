"""Find checkpoints, read and write their manifests, and verify their checksums.

Commands use this module before any rank starts, so it does not import torch.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal, some, too_new
from launcher.base.files import write_text
from launcher.records.migrations import evaluation_of_release_0_1
from launcher.records.settings import TrainSettings

# The newest format. A checkpoint declares the lowest one that it needs. Every release reads 1.
FORMAT = 5
NAME = "manifest.json"
Manifest = dict[str, Any]


class Damaged(Exception):
    """A checkpoint's file is missing, truncated or altered. The message says which."""


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def newest_first(parent: Path) -> list[Path]:
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def newest_step(parent: Path) -> int:
    """The step of the newest checkpoint, or 0 if there is none."""
    return max(map(step_of, newest_first(parent)), default=0)


def candidates(key: str, name: str) -> list[Path]:
    """Resolve the config value `key=name`, a checkpoint or a run, to checkpoints, newest first."""
    path = Path(name).expanduser().absolute()
    if (path / NAME).exists() or any(path.glob("rank-*.safetensors")):
        return [path]
    if found := newest_first(path / "checkpoints") or newest_first(path):
        return found
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise Refusal(
        f"{key}={name} {problem}.\nGive a run's folder, or one of its checkpoints/step-*."
    )


def choose(run: Path, wants_best: bool, train: TrainSettings) -> Path:
    """The best or the last of a run's checkpoints."""
    if not (found := newest_first(run / "checkpoints")):
        raise Refusal(
            f"{run} has no checkpoint.\nWait for one, or give weights with --checkpoint PATH."
        )
    if not wants_best:
        return found[0]
    if (best := best_of(costs_in(found[0].parent, train.cost))) is None:
        raise Refusal(
            f"no checkpoint of {run} has a finite {train.monitor}, so none is the best.\n"
            "Use --checkpoint last."
        )
    return found[0].with_name(folder_name(best))


def named(run: Path, name: str | int, train: TrainSettings) -> Path:
    """The checkpoint that a user means by a step, `best`, `last` or a path."""
    if (name := str(name).strip()) in ("best", "last"):
        return choose(run, name == "best", train)
    if not name.isdigit():
        return candidates("--checkpoint", name)[0]
    kept = {step_of(path): path for path in reversed(newest_first(run / "checkpoints"))}
    if int(name) not in kept:
        steps = f"It has those of {some(map(str, kept), 30)}." if kept else "It has none."
        raise Refusal(
            f"{run} has no checkpoint of step {name}.\n{steps} checkpoint.keep_every keeps more."
        )
    return kept[int(name)]


def evaluation_in(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics of the evaluation at the checkpoint's step, or {} if there was none."""
    if "evaluation" in manifest:
        return dict(manifest["evaluation"])
    return evaluation_of_release_0_1(manifest)


def costs_in(parent: Path, cost: Callable[[Mapping[str, Any]], float]) -> dict[int, float]:
    """Map the step of each readable checkpoint to its monitored metric, where lower is better."""
    return {step: cost(evaluation_in(manifest)) for step, manifest in readable_in(parent)}


def readable_in(parent: Path) -> Iterator[tuple[int, Manifest]]:
    """Yield the step and the manifest of each checkpoint that has a sound one, oldest first."""
    for folder in reversed(newest_first(parent)):
        with suppress(Damaged):
            yield step_of(folder), read(folder)


def best_first(costs: Mapping[int, float]) -> list[int]:
    """Order the steps that have a finite cost, lowest first. A tie goes to the earliest step."""
    return sorted((s for s in sorted(costs) if math.isfinite(costs[s])), key=costs.__getitem__)


def best_of(costs: Mapping[int, float]) -> int | None:
    return next(iter(best_first(costs)), None)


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
    # Check the version first, since a later format may compute the checksum differently.
    if isinstance(version, int) and version > FORMAT:
        raise too_new(folder, version, FORMAT)
    if recorded != _digest(manifest):
        raise Damaged(f"{path} has been altered")
    return manifest


def damaged_files(
    folder: Path,
    manifest: Manifest,
    names: Iterable[str],
    heartbeat: Callable[[], None] = lambda: None,
) -> dict[str, str]:
    """Verify the files in `names`, and return an error message for each damaged one."""
    faults = {}
    for name in names:
        try:
            _verify(folder / name, manifest["files"][name], heartbeat)
        except Damaged as error:
            faults[name] = str(error)
    return faults


def _verify(path: Path, expected: dict[str, Any], heartbeat: Callable[[], None]) -> None:
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    if (size := path.stat().st_size) != expected["bytes"]:
        raise Damaged(f"{path} has {size} bytes instead of {expected['bytes']}")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
            heartbeat()
    if digest.hexdigest() != expected["sha256"]:
        raise Damaged(f"{path} has been altered: its checksum differs")


def _digest(manifest: Manifest) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
