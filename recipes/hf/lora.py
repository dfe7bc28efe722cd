"""LoRA through PEFT: add the adapters, and write them out alone or merged into the weights."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher import Refusal
from launcher.plugins import suggest
from launcher.values import Count, Fraction, Positive

from .added_rows import CHANGE, train_last_rows, with_trained_rows

_PREFIX = "base_model.model."


def plain_name(name: str) -> str:
    """A weight's name without what PEFT's wrappers have added to it."""
    return name.removeprefix(_PREFIX).replace(".base_layer", "")


@dataclass(frozen=True)
class Lora:
    """The `recipe.lora.*` keys. Without a rank, there is no LoRA."""

    rank: Count | None = None
    alpha: Positive | None = None  # by default, twice the rank
    dropout: Fraction = 0.0
    targets: list[str] | str = "all-linear"
    merge: bool = False
    train_added_tokens: bool = True

    def add_to(self, model: Any, added_tokens: int, revision: str | None = None) -> Any:
        from peft import LoraConfig, get_peft_model

        assert self.rank
        config = LoraConfig(
            task_type="CAUSAL_LM",
            revision=revision,
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=self._layers_in(model),
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # which it sets right itself
                adapted = get_peft_model(model, config)
        except ValueError as error:
            raise Refusal(
                f"PEFT rejects the recipe.lora.* settings: {error}\n"
                "Name the layers to adapt, as in recipe.lora.targets=[q_proj,v_proj]."
            ) from None
        if adapted.peft_config["default"].target_parameters:
            raise Refusal(
                "PEFT takes some of recipe.lora.targets for this model's fused experts, which "
                "cannot be adapted here.\nName the attention's layers, as in "
                "recipe.lora.targets=[q_proj,v_proj]."
            )
        tables = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
        if added_tokens and any(layer in tables for layer in _layers(adapted).values()):
            raise Refusal(
                "the embedding has been resized, and PEFT cannot save that together with an "
                "adapter of it or of the head.\nLeave those two out of recipe.lora.targets."
            )
        for layer in _layers(adapted).values():
            # They have followed their base weights to the meta device, and are small.
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu").float()
            layer.reset_lora_parameters("default", True)
        if added_tokens and self.train_added_tokens:
            train_last_rows(tables, added_tokens)
        if self.merge:
            _check_mergeable(adapted)
        return adapted

    def _layers_in(self, model: Any) -> list[str]:
        """The layers to adapt. PEFT's own "all-linear" would rewrite fused experts on each pass."""
        from transformers.pytorch_utils import Conv1D

        kinds = (nn.Linear, Conv1D, nn.Embedding)
        layers = {name: m for name, m in model.named_modules() if isinstance(m, kinds)}
        if self.targets == "all-linear":
            head = model.get_output_embeddings()
            # A router is a linear layer by its class, and gives more than one tensor.
            plain = (n for n, m in layers.items() if "Router" not in type(m).__name__)
            return [
                n
                for n in plain
                if layers[n] is not head and not isinstance(layers[n], nn.Embedding)
            ]
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        for target in targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                raise Refusal(
                    f"recipe.lora.targets has {target}, and no linear layer's or embedding's name "
                    "ends in that.\n"
                    + suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in layers))
                )
        return targets


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """PEFT's `disable_adapter` would also freeze the adapters, which engines take for a change."""
    scalings = [layer.scaling for layer in _layers(model).values()]
    kept = [dict(each) for each in scalings]
    for each in scalings:
        each.update(dict.fromkeys(each, 0.0))
    try:
        yield
    finally:
        for each, values in zip(scalings, kept, strict=True):
            each.update(values)


def save_adapter(model: Any, weights: Mapping[str, Tensor], folder: Path, is_resized: bool) -> None:
    """What `PeftModel.from_pretrained` loads. A resized embedding goes with it."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings()) if is_resized else ()
    inside = tuple(f"{name}." for name, module in model.named_modules() if module in tables)
    names = (name for name in weights if ".lora_" in name or name.startswith(inside))
    state = {name: with_trained_rows(weights, name) for name in names if not name.endswith(CHANGE)}
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=is_resized)


def merging(model: Any, weights: Mapping[str, Tensor]) -> Callable[[str], Tensor]:
    """A function that reads a weight by its plain name, with its adapter merged in."""
    names, layers = {plain_name(name): name for name in weights}, _layers(model)
    model.load_state_dict({n: weights[n] for n in weights if ".lora_" in n}, strict=False)

    @torch.no_grad()
    def read(name: str) -> Tensor:
        weight = with_trained_rows(weights, names[name]).float()
        for path, layer in layers.items():
            if f"{plain_name(path)}.weight" == name:
                weight = weight + layer.get_delta_weight("default")
        return weight

    return read


def _layers(model: Any) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def _check_mergeable(model: Any) -> None:
    holders = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for name, layer in _layers(model).items():
        if holders.count(id(getattr(layer.get_base_layer(), "weight", None))) > 1:
            raise Refusal(
                f"{plain_name(name)} shares its weight with another layer, which merging its "
                "adapter would change too.\nLeave it out of recipe.lora.targets, or do not merge."
            )
