"""Have transformers load a model's first layers, to see what they do and how they were stored."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.weights import WeightFiles

from .probe import probe_model


def try_loading(
    skeleton: Any, config: Any, folder: Path | None, keys: Mapping[str, str]
) -> dict[str, Any]:
    """The model's traits, the weights that its files lack, and why those cannot be read directly.

    Without a `folder`, the weights are drawn. `keys` has the weights' names in its safetensors.
    """
    with _quietly():
        try:
            model, missing = _first_layers(config, folder, _layers_of_each_kind(skeleton))
            traits = probe_model(model)
        except Exception:  # some models do not work without their later layers
            model, missing = _first_layers(config, folder, None)
            traits = probe_model(model)
    obstacle = _obstacle(skeleton, model, folder, keys) if folder else ""
    return {"behaviour": traits, "obstacle": obstacle, "missing": missing}


def _first_layers(config: Any, folder: Path | None, count: int | None) -> tuple[Any, list[str]]:
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)
    if count:
        text = config.get_text_config()
        text.num_hidden_layers = min(count, text.num_hidden_layers)
    if not folder:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval(), []
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    return model, sorted(loading["missing_keys"])


def _obstacle(skeleton: Any, model: Any, folder: Path, keys: Mapping[str, str]) -> str:
    if not any(folder.glob("model.safetensors*")):
        return "it has no safetensors files"
    files, loaded = WeightFiles(folder), model.state_dict()
    unlike = [name for name in skeleton.state_dict() if name not in keys] or [
        name
        for name, key in keys.items()
        if name in loaded and not torch.equal(loaded[name].float(), files[key].float())
    ]
    return f"transformers makes {unlike[0]} from other tensors of its files" if unlike else ""


def _layers_of_each_kind(model: Any) -> int:
    """How many of its first layers a model needs to have every kind, and at least two."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers = max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(name, *layer.state_dict()) for name, layer in zip(types, layers, strict=False)]
    return max(2, *(kinds.index(kind) + 1 for kind in kinds))


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the warning and the progress bar that the layers which are left out would cause."""
    from transformers.utils import logging

    level, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bar:
            logging.enable_progress_bar()
