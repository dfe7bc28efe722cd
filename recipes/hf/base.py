"""What the recipes for Hugging Face models share: loading, LoRA, freezing, and the export."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from launcher import Recipe, Refusal, notice
from launcher.plugins import require, suggest
from launcher.text import existing_file
from launcher.values import Count
from launcher.weights import from_files

from ..gpt import decay_matrices_only
from . import batches
from .batches import Batch
from .examples import Sample
from .exporting import first_difference, save_model, save_stops, save_tokenizer
from .hub import by_name
from .lora import Lora, merging, plain_name, save_adapter
from .pretrained import Pretrained


class PretrainedRecipe(Recipe):
    """Trains `model`, a folder or a name on the hub. `export` writes what `from_pretrained` loads.

    docs/reference/config.md describes each argument.
    """

    def __init__(
        self,
        model: str,
        context: Count,
        chat_template: str | None = None,
        packing: bool = False,
        freeze: str | list[str] | None = None,
        lora: Lora | None = None,
        revisions: list[str] | None = None,
        from_scratch: bool = False,
    ) -> None:
        template = existing_file("recipe.chat_template", chat_template) if chat_template else None
        self.name, self.commits = model, by_name(revisions or [])
        self.pretrained = Pretrained(model, template, self.commits.get(model), from_scratch)
        self.context, self.packing = context, packing
        self.freeze = [freeze] if isinstance(freeze, str) else freeze or []
        self.lora = lora or Lora()

    def check(self) -> None:
        require(f"recipe.model={self.name}", "transformers", ">=4.56")
        if self.packing:  # before that, transformers lets the examples of a row see one another
            require("recipe.packing", "torch", ">=2.6")
        if self.lora.rank and self.pretrained.from_scratch:
            raise Refusal(
                "recipe.lora adapts weights that recipe.from_scratch would draw at random.\n"
                "Leave one of the two out."
            )
        if self.lora.rank:
            require("recipe.lora", "peft", ">=0.18")
        elif self.lora != Lora():
            raise Refusal("recipe.lora.* has settings, but no rank.\nAdd recipe.lora.rank=8.")
        self.pretrained.check_folder()
        if self.context < 2:
            raise Refusal("recipe.context must be at least 2: one token, and the next to predict.")

    def prepare(self) -> None:
        self._check_model(self.pretrained)
        self._adapted(self.pretrained.skeleton())  # which refuses names that the model lacks

    def _check_model(self, pretrained: Pretrained) -> None:
        pretrained.check(self.context)
        if self.packing and (why := pretrained.why_packing_fails(self.context)):
            raise Refusal(
                f"{pretrained.name} cannot have several examples in one row: {why}.\n"
                "Use recipe.packing=false."
            )

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    def arranged(self, samples: Sequence[Sample]) -> Batch:
        """The examples as a batch, packed or padded."""
        return batches.packed(samples, self.context) if self.packing else batches.padded(samples)

    def learnt_stops(self) -> list[str]:
        """The tokens at which the data teaches the model to stop, for the export to stop at."""
        return []

    def model(self) -> nn.Module:
        model: nn.Module = self._adapted(self.pretrained.build())
        return model

    def _adapted(self, base: Any) -> Any:
        base.name_or_path = self.pretrained.address  # which an adapter names as its base
        added_tokens, revision = self.pretrained.added_tokens, self.pretrained.revision
        model = self.lora.add_to(base, added_tokens, revision) if self.lora.rank else base
        weights = {plain_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
        for pattern in self.freeze:
            # It may stand for any whole parts of a name, as "layers.0" does.
            matched = [
                p for name, p in weights.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")
            ]
            if not matched:
                parts = dict.fromkeys(name.rpartition(".")[0] for name in weights)
                raise Refusal(
                    f"recipe.freeze has {pattern}, which matches no parameter.\n"
                    + suggest(pattern, list(parts)[:12])
                )
            for weight in matched:
                weight.requires_grad_(False)
        return model

    def init_weights(self, module: nn.Module) -> None:
        self.pretrained.fill(module)

    def parameter_groups(self, model: nn.Module) -> Iterable[dict[str, Any]]:
        return decay_matrices_only(model)

    @from_files
    def export(self, model: Any, folder: Path) -> None:
        """`model` is the run's files, unless a subclass passes on a whole model."""
        weights = model.state_dict() if isinstance(model, nn.Module) else model
        pretrained, read = self.pretrained, weights.__getitem__
        stops = self.learnt_stops()
        if self.lora.rank:
            adapted = self._adapted(pretrained.skeleton())
            save_adapter(adapted, weights, folder / "adapter", bool(pretrained.added_tokens))
            save_tokenizer(pretrained, folder / "adapter")
            if new := save_stops(pretrained, folder / "adapter", stops):
                notice(
                    f"the model has learnt to stop at {', '.join(new)}, and PEFT takes the end "
                    f"tokens from {self.name}. Give `generate` the generation_config of adapter/."
                )
            read = merging(adapted, weights)
            names = {plain_name(name): name for name in weights}
            if other := first_difference(pretrained, lambda name: weights[names[name]]):
                notice(
                    f"warning: the run's {other} is not that of {self.name}, so adapter/ does not "
                    "fit that model. Use pretrained/, which has the merged weights."
                )
            elif not self.lora.merge:
                return
        save_model(pretrained, folder / "pretrained", read)
        save_stops(pretrained, folder / "pretrained", stops)
        save_tokenizer(pretrained, folder / "pretrained")
