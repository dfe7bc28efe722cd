"""The paths of the texts and images that a recipe logs: media/NAME/step-000100.txt or .png."""

import re
from pathlib import Path
from urllib.parse import quote, unquote

SUFFIXES = {"text": ".txt", "image": ".png"}


def path_for(run: Path, name: str, step: int, kind: str) -> Path:
    folder = re.sub(r"^\.", "%2E", quote(name, safe=" "))  # escape slashes and a leading dot
    return run / "media" / folder / f"step-{step:06d}{SUFFIXES[kind]}"


def logged_in(run: Path) -> dict[str, dict[int, Path]]:
    """The files of each name, by step."""
    found: dict[str, dict[int, Path]] = {}
    for path in sorted(run.glob("media/*/step-*")):
        if match := re.fullmatch(r"step-(\d+)\.(txt|png)", path.name):
            found.setdefault(unquote(path.parent.name), {})[int(match[1])] = path
    return found
