"""Turn a checkpoint into plain weights: a safetensors file, or a model on the CPU."""

from functools import partial
from pathlib import Path

import torch

from launcher.base.errors import Refusal, some
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.tensorfile import FILE_BYTES, Entry, write_model
from launcher.model.buffers import Buffers, register
from launcher.model.building import build_model
from launcher.model.modes import start_training
from launcher.model.weights import named_tensors, take_initial_values
from launcher.recipe import Recipe


def write_weights(
    reader: Reader, folder: Path, file_bytes: int = FILE_BYTES, stem: str = "model"
) -> None:
    """model.safetensors or ema.safetensors, with every name that `load_state_dict` asks for."""
    entries = {
        name: Entry(reader.dtype(key), reader.shape(key), partial(reader.parts, key))
        for name, key in reader.state_keys(ema=stem == "ema").items()
    }
    write_model(folder, entries, stem, file_bytes)


def write_results(reader: Reader, folder: Path) -> None:
    """The weights, and their moving average if there is one that has not taken their place."""
    write_weights(reader, folder)
    if reader.keys("ema") and not reader.manifest.get("ema_only"):
        write_weights(reader, folder, stem="ema")


@torch.no_grad()
def plain_model(recipe: Recipe, seed: int, reader: Reader, ema: bool = False) -> torch.nn.Module:
    """A new model of the recipe's, in fp32 on the CPU, with a checkpoint's weights."""
    model = build_model(recipe, seed)
    start_training(model)  # the mode in which the weights were saved
    initial = take_initial_values(recipe, model, seed, torch.float32)
    tensors, keys = named_tensors(model), reader.state_keys(ema=ema)
    _check_fit(model, reader)
    for name, value in initial:  # a buffer that is not persistent has only its initial value
        tensors[name].data = reader.read(keys[name]) if name in keys else value
    for name in reader.manifest.get("late_buffers", []):
        register(model, name, reader.read(keys[name]))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    model.eval()
    return model


def _check_fit(model: torch.nn.Module, reader: Reader) -> None:
    keys, late = reader.state_keys(), reader.manifest.get("late_buffers", [])
    parameters = dict(model.named_parameters(remove_duplicate=False))
    known = {*parameters, *dict(model.named_buffers(remove_duplicate=False)), *late}
    misfits = [name for name in keys if name not in known]
    misfits += [name for name in (*parameters, *Buffers(model).persistent()) if name not in keys]
    misfits += [
        name
        for name, parameter in parameters.items()
        if name in keys and reader.shape(keys[name]) != list(parameter.shape)
    ]
    if misfits:
        raise Refusal(
            f"{reader.folder} does not fit the recipe's model, at {some(misfits)}.\n"
            "Use the recipe as it was when it was trained."
        )
