"""Write a trained model, its tokenizer and its end tokens in the format of transformers."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.weights import write_weights

from .pretrained import Pretrained, stops_of


def save_model(pretrained: Pretrained, folder: Path, read: Callable[[str], Tensor]) -> None:
    """Write what `from_pretrained` loads, asking `read` for one weight at a time."""
    model = pretrained.skeleton()
    if not pretrained.is_direct:
        _save_converted(model, folder, read)
        return
    distinct = {*dict(model.named_parameters()), *dict(model.named_buffers())}
    write_weights(folder, {n: t for n, t in model.state_dict().items() if n in distinct}, read)
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    model.config.save_pretrained(folder)
    for path in pretrained.folder.glob("generation_config.json"):
        shutil.copyfile(path, folder / path.name)


def _save_converted(model: Any, folder: Path, read: Callable[[str], Tensor]) -> None:
    """transformers has to hold the whole model, to turn its weights into those of the files."""
    model.load_state_dict({name: read(name).float() for name in model.state_dict()}, assign=True)
    # It leaves a head untied, whatever the config says, if the files have one that differs.
    if torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.tie_weights()
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    model.save_pretrained(folder)


def save_stops(pretrained: Pretrained, folder: Path, tokens: list[str]) -> list[str]:
    """Have generation from an export also end at these tokens. Returns those that are new."""
    if not tokens:
        return []
    known = stops_of(own := pretrained.skeleton().generation_config)
    ids = dict(zip(tokens, pretrained.tokenizer.convert_tokens_to_ids(tokens), strict=True))
    if new := [token for token in tokens if ids[token] not in known]:
        own.eos_token_id = [*known, *map(ids.get, new)]
        # Not `save_pretrained`, which refuses the inconsistent settings that many models have.
        values = own.to_diff_dict() | {"_from_model_config": False}
        (folder / "generation_config.json").write_text(json.dumps(values, indent=2) + "\n")
    return new


def save_tokenizer(pretrained: Pretrained, folder: Path) -> None:
    if pretrained.has_tokenizer:
        pretrained.tokenizer.save_pretrained(folder)


def first_difference(pretrained: Pretrained, read: Callable[[str], Tensor]) -> str | None:
    """The first weight in which the files differ from `read` by more than rounding."""
    model = pretrained.skeleton()
    keys = pretrained.keys(model)
    for name, weight in model.named_parameters():
        if name in keys and (pretrained.is_direct or weight is model.get_input_embeddings().weight):
            theirs = pretrained.files[keys[name]]
            ours = read(name)[: len(theirs)] if theirs.ndim else read(name)
            if not torch.allclose(ours.float(), theirs.float(), rtol=2**-8, atol=1e-7):
                return str(name)
    return None
