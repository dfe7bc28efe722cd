"""Models and data sets on the Hugging Face hub, each at the commit that a run was planned with."""

import json
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from omegaconf import DictConfig, ListConfig, OmegaConf

from launcher import Refusal
from launcher.cache import cache_root, cached

from .records import is_on_hub

NOT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_TIMEOUT_SECONDS = 5  # for looking up the latest commit


def pin(models: Any, *data: Any) -> list[str]:
    """`${hub_revisions:...}`: `NAME@COMMIT` for each of these that is on the hub.

    `models` is one, or a list in which some may be null.
    """
    wanted = [("dataset", name) for name in _names(data) if is_on_hub(name)]
    for model in map(str, filter(None, [models] if isinstance(models, str) else models or [])):
        is_path = model.startswith((".", "/", "~")) or Path(model).exists()
        wanted += [] if is_path else [("model", model)]
    return [f"{name}@{commit}" for kind, name in wanted if (commit := _latest(kind, name))]


def _names(value: Any) -> list[str]:
    """The names in a key of data, or in `recipe.sources`."""
    if isinstance(value, DictConfig):
        return _names([each.get("data") for each in value.values() if isinstance(each, DictConfig)])
    if isinstance(value, list | tuple | ListConfig):
        return [name for each in value for name in _names(each)]
    return [str(value)]


OmegaConf.register_new_resolver("hub_revisions", pin, replace=True)


def by_name(revisions: Iterable[str]) -> dict[str, str]:
    return {name: commit for name, _, commit in (each.rpartition("@") for each in revisions)}


@cache
def _latest(kind: str, name: str) -> str | None:
    """The latest commit on the hub or, without a network, the last one that was seen."""
    note = cache_root() / "hub" / quote(f"{kind}/{name}", safe="")
    with suppress(Exception):  # the hub's client has no common class for its errors
        from huggingface_hub import HfApi

        commit = str(HfApi().repo_info(name, repo_type=kind, timeout=_TIMEOUT_SECONDS).sha)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(commit)
        return commit
    return note.read_text() if note.is_file() else None


def fetch_model(key: str, name: str, revision: str | None, with_weights: bool = True) -> Path:
    """The model's folder in the hub's cache. Once it is downloaded, no network is needed."""
    from huggingface_hub import list_repo_files, snapshot_download

    def download(marker: Path) -> None:
        files = list(filter(_is_needed, list_repo_files(name, revision=revision)))
        files = [file for file in files if with_weights or not file.endswith(".safetensors")]
        snapshot_download(name, revision=revision, allow_patterns=files)
        (marker / "files.json").write_text(json.dumps(files))

    def local() -> Path | None:
        with suppress(Exception):
            only: dict[str, Any] = {"local_files_only": True, "allow_patterns": ["config.json"]}
            return Path(snapshot_download(name, revision=revision, **only))
        return None

    def is_whole(folder: Path) -> bool:
        return not with_weights or _has_all_weights(folder)

    try:
        marker = cached("hf_download" if with_weights else "hf_config", [name, revision], download)
        files, folder = json.loads((marker / "files.json").read_text()), local()
        if not (folder and all((folder / file).exists() for file in files)):  # a cleared cache
            download(marker)
    except Exception as error:
        if not ((folder := local()) and is_whole(folder)):  # which another program fetched
            raise _not_fetched(key, name, error) from None
    if not ((folder := local()) and is_whole(folder)):
        raise Refusal(f"{key}={name} has no safetensors weights.\nUse a model that has.")
    return folder


def _is_needed(file: str) -> bool:
    is_on_top = "/" not in file and not file.startswith("consolidated")  # another program's copy
    patterns = [*NOT_WEIGHTS, "*.safetensors"] if is_on_top else [MORE_TEMPLATES]
    return any(fnmatch(file, pattern) for pattern in patterns)


def _has_all_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    parts = json.loads(index.read_text())["weight_map"].values() if index.exists() else None
    return all((folder / part).exists() for part in parts or ["model.safetensors"])


def _not_fetched(key: str, name: str, error: Exception) -> Refusal:
    if type(error).__name__ == "GatedRepoError":
        return Refusal(
            f"{key}={name} is gated.\nAccept its terms on its page on the hub, and log in "
            "with `hf auth login` or HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0]
    return Refusal(
        f"{key}={name} could not be fetched: {cause}\nCheck the name. For nodes without a "
        "network, first run `python -m launcher prepare` with the same overrides."
    )
