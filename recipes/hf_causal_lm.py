"""Fine-tune a Hugging Face causal language model on text, pairs or chats, whole or with LoRA."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import launcher
from launcher import Recipe, Refusal, notice
from launcher.cache import cached
from launcher.plugins import require, suggest
from launcher.text import existing_file
from launcher.values import Count, Fraction
from launcher.weights import from_files

from .corpus import IGNORED, spread
from .gpt import decay_matrices_only
from .hf import batches
from .hf.batches import Batch
from .hf.examples import Examples, Long, Sample, TokenCacheWriter
from .hf.hub import by_name
from .hf.layouts import RecordParser
from .hf.lora import Lora, merging, plain_name, save_adapter
from .hf.packing import assuming_packing
from .hf.pretrained import Pretrained
from .hf.probe import logits_only_at
from .hf.records import Data
from .hf.tokens import Encoder

_EVAL_EXAMPLES = 256  # of those that are held out from the training data


class CausalLM(Recipe):
    """Supervised fine-tuning of `model`, a folder or a name on the hub, on `data`.

    `prepare` tokenises the data into the cache. The loss is the mean cross-entropy over the learnt
    tokens: all of a text, a pair's completion, or the assistant's turns. `export` writes what
    `from_pretrained` loads. docs/reference/config.md describes each argument.
    """

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | list[str] | None = None,
        context: Count = 128,
        held_out: Fraction = 0.1,
        eval_examples: Count | Literal["auto"] | None = "auto",
        eval_data: str | list[str] | None = None,
        subset: str | None = None,
        split: str = "train",
        eval_split: str | None = None,
        columns: Mapping[str, str | None] | None = None,
        chat_template: str | None = None,
        long: Long = "refuse",
        packing: bool = False,
        freeze: str | list[str] | None = None,
        lora: Lora | None = None,
        held_out_by_file: bool = True,
        revisions: list[str] | None = None,
    ) -> None:
        template = existing_file("recipe.chat_template", chat_template) if chat_template else None
        commits = by_name(revisions or [])
        self.name, self.pretrained = model, Pretrained(model, template, commits.get(model))
        self.data = Data("recipe.data", data, subset, split)
        if (subset or split != "train") and not self.data.has_splits:
            raise Refusal(
                "recipe.subset and recipe.split choose a part of a data set, and recipe.data names "
                "files.\nLeave them out."
            )
        self.evaluated = None
        if eval_data or eval_split:
            self.evaluated = Data(
                "recipe.eval_data", eval_data or data, subset, eval_split or split
            )
            if self.evaluated.identity == self.data.identity and not eval_data:
                raise Refusal(
                    f"recipe.eval_split={eval_split} is the training data.\n"
                    "Name another split of a data set, or a file with recipe.eval_data."
                )
        for each in filter(None, [self.data, self.evaluated]):
            each.revisions = commits
        self.held_out, self.held_out_by_file = held_out, held_out_by_file
        usual = None if self.evaluated else _EVAL_EXAMPLES
        self.eval_examples = usual if eval_examples == "auto" else eval_examples
        self.columns = RecordParser(columns or {}).renamed
        self.context, self.long, self.packing = context, long, packing
        self.freeze = [freeze] if isinstance(freeze, str) else freeze or []
        self.lora = lora or Lora()

    def check(self) -> None:
        require("recipe=hf_causal_lm", "transformers", ">=4.56")
        if self.packing:  # before that, transformers lets the examples of a row see one another
            require("recipe.packing", "torch", ">=2.6")
        if self.lora.rank:
            require("recipe.lora", "peft", ">=0.18")
        elif self.lora != Lora():
            raise Refusal("recipe.lora.* has settings, but no rank.\nAdd recipe.lora.rank=8.")
        is_path = self.name.startswith((".", "/", "~")) or Path(self.name).exists()
        if is_path and not Path(self.name, "config.json").expanduser().is_file():
            raise Refusal(
                f"recipe.model={self.name} is not a folder with a config.json.\n"
                "Give one that save_pretrained wrote, or a name on the Hugging Face hub."
            )
        if self.context < 2:
            raise Refusal("recipe.context must be at least 2: one token, and the next to predict.")

    def prepare(self) -> None:
        self.pretrained.check(self.context)
        traits = self.pretrained.traits
        if self.packing and (why := self.pretrained.why_packing_fails(self.context)):
            raise Refusal(
                f"{self.name} cannot have several examples in one row: {why}.\n"
                "Use recipe.packing=false."
            )
        if not traits.has_plain_loss:
            notice(
                f"the loss of {self.name} has terms besides the cross-entropy. One that balances "
                "experts does so in each micro-batch, so it depends on train.micro_batch_size and "
                "on the number of ranks."
            )
        self._adapted(self.pretrained.skeleton())  # which refuses names that the model lacks
        for data in filter(None, [self.data, self.evaluated]):
            (examples := self._examples(data)).emit_notices(data.name)
            if not len(examples):
                raise Refusal(
                    f"{data.name} has no example that fits.\nAdd data, or raise recipe.context."
                )
        if not len(train := self.train_data()):
            raise Refusal(
                f"{self.data.name} leaves no example to train on.\nLower recipe.held_out."
            )
        print(f"{self.data.name}: {train.counts()}")
        if held_out := self.eval_data():
            print(f"{self.evaluated.name if self.evaluated else 'held out'}: {held_out.counts()}")
        print(f"the first example, with [[what is learnt]]:\n{train.shown(0, self.tokenizer)}")

    # Data

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    def _examples(self, data: Data) -> Examples:
        def tokenise(folder: Path) -> None:
            parts = (data, RecordParser(self.columns), Encoder(self.tokenizer, self.context))
            TokenCacheWriter(*parts, self.context, self.long)(folder)

        settings = [launcher.__version__, self.columns, self.context, self.long]
        inputs = [*data.identity, *settings, *self.pretrained.tokenizer_files]
        return Examples(cached("hf_examples", inputs, tokenise))

    def _divided(self) -> tuple[Examples, Examples]:
        """Without data of its own, the evaluation gets the last `held_out` of each file."""
        whole = self._examples(self.data)
        if self.evaluated:
            return whole, self._examples(self.evaluated)
        return whole.divided(self.held_out, self.held_out_by_file)

    def train_data(self) -> Examples:
        return self._divided()[0]

    def eval_data(self) -> Examples | None:
        held_out = self._divided()[1]
        numbers = spread(held_out.numbers, self.eval_examples)
        return Examples(held_out.folder, numbers) if len(numbers) else None

    def collate(self, samples: list[Sample]) -> Batch:
        if not self.pretrained.traits.has_plain_loss:
            return batches.whole(samples)
        return batches.packed(samples, self.context) if self.packing else batches.padded(samples)

    def weight(self, batch: Batch) -> float:
        targets = batch["labels"][:, 1:] if "labels" in batch else batch["targets"]
        return int((targets != IGNORED).sum())

    # The model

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

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if "labels" in batch:
            own: Tensor = model(**batch, use_cache=False).loss
            return own
        # A compiler would have to start again for each number of learnt tokens.
        selects = self.pretrained.traits.can_select and not torch.compiler.is_compiling()
        positions = {"position_ids": batch["positions"]} if "positions" in batch else {}
        with (
            logits_only_at(model, batch["learnt"]) if selects else nullcontext(),
            assuming_packing(bool(positions)),
        ):
            logits = model(input_ids=batch["inputs"], use_cache=False, **positions).logits
        targets = batch["targets"].flatten()
        targets = targets[batch["learnt"]] if selects else targets
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets)

    @from_files
    def export(self, model: Any, folder: Path) -> None:
        """`model` is the run's files, unless a subclass passes on a whole model."""
        weights = model.state_dict() if isinstance(model, nn.Module) else model
        pretrained, read = self.pretrained, weights.__getitem__
        stops = self._examples(self.data).stats.turn_ends
        if self.lora.rank:
            adapted = self._adapted(pretrained.skeleton())
            save_adapter(adapted, weights, folder / "adapter", bool(pretrained.added_tokens))
            self.tokenizer.save_pretrained(folder / "adapter")
            if new := pretrained.save_stops(folder / "adapter", stops):
                notice(
                    f"the model has learnt to stop at {', '.join(new)}, and PEFT takes the end "
                    f"tokens from {self.name}. Give `generate` the generation_config of adapter/."
                )
            read = merging(adapted, weights)
            names = {plain_name(name): name for name in weights}
            if other := pretrained.first_difference(lambda name: weights[names[name]]):
                notice(
                    f"warning: the run's {other} is not that of {self.name}, so adapter/ does not "
                    "fit that model. Use pretrained/, which has the merged weights."
                )
            elif not self.lora.merge:
                return
        pretrained.save(folder / "pretrained", read)
        pretrained.save_stops(folder / "pretrained", stops)
        self.tokenizer.save_pretrained(folder / "pretrained")
