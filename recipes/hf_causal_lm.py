"""Train a Hugging Face causal language model on text, tokens or chats, whole or with LoRA."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, StackDataset

from launcher import Mean, Mixture, Recipe, Refusal, notice
from launcher.plugins import require, suggest
from launcher.text import existing_file
from launcher.values import Count, Fraction
from launcher.weights import from_files

from .corpus import IGNORED, spread
from .gpt import decay_matrices_only
from .hf import batches
from .hf.batches import Batch
from .hf.examples import Long, shown
from .hf.hub import by_name
from .hf.layouts import RecordParser
from .hf.lora import Lora, merging, plain_name, save_adapter
from .hf.packing import assuming_packing
from .hf.pretrained import Pretrained
from .hf.probe import logits_only_at
from .hf.records import Data
from .hf.sources import Source, checked_sources

_EVAL_EXAMPLES = 256  # of those that are held out from the training data


class CausalLM(Recipe):
    """Trains `model`, a folder or a name on the hub, on `data` or on a mixture of `sources`.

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
        sources: Mapping[str, Any] | None = None,
        token_dtype: str | None = None,
        from_scratch: bool = False,
    ) -> None:
        template = existing_file("recipe.chat_template", chat_template) if chat_template else None
        commits = by_name(revisions or [])
        self.name = model
        self.pretrained = Pretrained(model, template, commits.get(model), from_scratch)
        self.context, self.packing = context, packing
        shared = {"subset": subset, "split": split, "columns": columns, "token_dtype": token_dtype}

        def source(key: str, given: Mapping[str, Any]) -> Source:
            own: dict[str, Any] = shared | dict(given)
            named = Data(key, own["data"], own["subset"], own["split"])
            named.revisions = commits
            renamed = RecordParser(own["columns"] or {}).renamed
            return Source(named, self.pretrained, context, long, renamed, own["token_dtype"])

        entries = checked_sources(sources or {})
        if entries and (data or (eval_split and not eval_data)):
            raise Refusal(
                f"recipe.sources and recipe.{'data' if data else 'eval_split'} are both set.\n"
                "Give each source its own data, and any other held-out data with recipe.eval_data."
            )
        self.weights = {name: entry["weight"] for name, entry in entries.items()}
        self.sources = {n: source(f"recipe.sources.{n}.data", each) for n, each in entries.items()}
        if not entries:
            self.sources[""] = source("recipe.data", {"data": data})
            if (subset or split != "train") and not self.sources[""].data.has_splits:
                raise Refusal(
                    "recipe.subset and recipe.split choose a part of a data set, and recipe.data "
                    "names files.\nLeave them out."
                )
        self.evaluated = None
        if eval_data or eval_split:
            given = {"data": eval_data or data, "split": eval_split or split}
            self.evaluated = source("recipe.eval_data", given)
            if not eval_data and self.evaluated.data.identity == self.sources[""].data.identity:
                raise Refusal(
                    f"recipe.eval_split={eval_split} is the training data.\n"
                    "Name another split of a data set, or a file with recipe.eval_data."
                )
        self.held_out, self.held_out_by_file = held_out, held_out_by_file
        usual = None if self.evaluated else _EVAL_EXAMPLES
        self.eval_examples = usual if eval_examples == "auto" else eval_examples
        self.freeze = [freeze] if isinstance(freeze, str) else freeze or []
        self.lora = lora or Lora()

    def check(self) -> None:
        require("recipe=hf_causal_lm", "transformers", ">=4.56")
        if self.packing:  # before that, transformers lets the examples of a row see one another
            require("recipe.packing", "torch", ">=2.6")
        if self.weights:
            Mixture(self.sources, self.weights)  # which refuses bad weights
        if self.lora.rank and self.pretrained.from_scratch:
            raise Refusal(
                "recipe.lora adapts weights that recipe.from_scratch would draw at random.\n"
                "Leave one of the two out."
            )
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
        for source in filter(None, [*self.sources.values(), self.evaluated]):
            source.check()
        for name, source in self.sources.items():
            train, held_out = self._divided(source)
            if not len(train):
                raise Refusal(
                    f"{source.data.name} leaves no example to train on.\nLower recipe.held_out."
                )
            print(f"{name or source.data.name}: {train.counts()}")
            if len(held_out):
                print(f"held out: {held_out.counts()}")
            if self.pretrained.has_tokenizer:
                example = shown(train[0], self.tokenizer)
                print(f"the first example, with [[what is learnt]]:\n{example}")
        if self.evaluated:
            print(
                f"{self.evaluated.data.name}: {self._evaluated(self.evaluated.examples()).counts()}"
            )

    # Data

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    def _divided(self, source: Source) -> tuple[Any, Any]:
        """Without data of its own, the evaluation gets the last `held_out` of each file."""
        share = 0 if self.evaluated else self.held_out
        train, held_out = source.divided(share, self.held_out_by_file, self.eval_examples)
        return train, self._evaluated(held_out)

    def _evaluated(self, examples: Any) -> Any:
        return examples.only(spread(examples.numbers, self.eval_examples))

    def train_data(self) -> Any:
        parts = {name: self._divided(source)[0] for name, source in self.sources.items()}
        return Mixture(parts, self.weights, with_source=True) if self.weights else parts[""]

    def eval_data(self) -> Any:
        if self.evaluated:
            return self._evaluated(self.evaluated.examples())
        parts = [self._divided(source)[1] for source in self.sources.values()]
        if not any(map(len, parts)):
            return None
        if not self.weights:
            return parts[0]
        return ConcatDataset(map(_with_source, parts, itertools.count()))

    def collate(self, samples: list[Any]) -> Batch:
        has_sources = isinstance(samples[0][1], int)
        if not self.pretrained.traits.has_plain_loss:
            return batches.whole([each[0] for each in samples] if has_sources else samples)
        arrange = partial(batches.packed, context=self.context) if self.packing else batches.padded
        return batches.with_sources(arrange, samples) if has_sources else arrange(samples)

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

    def loss(self, model: nn.Module, batch: Batch) -> Any:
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
        chosen = batch["learnt"] if selects else slice(None)
        logits, targets = logits.flatten(0, 1).float(), batch["targets"].flatten()[chosen]
        if "sources" not in batch:
            return functional.cross_entropy(logits, targets)
        losses = functional.cross_entropy(logits, targets, reduction="none")
        means: dict[str, Tensor | Mean] = {"loss": losses.sum() / len(batch["learnt"])}
        for number, name in enumerate(self.sources):
            is_its = batch["sources"].flatten()[chosen] == number
            means[f"loss/{name}"] = Mean(
                (losses.detach() * is_its).sum() / is_its.sum(), is_its.sum()
            )
        return means

    @from_files
    def export(self, model: Any, folder: Path) -> None:
        """`model` is the run's files, unless a subclass passes on a whole model."""
        weights = model.state_dict() if isinstance(model, nn.Module) else model
        pretrained, read = self.pretrained, weights.__getitem__
        stops = list(dict.fromkeys(t for each in self.sources.values() for t in each.turn_ends))
        if self.lora.rank:
            adapted = self._adapted(pretrained.skeleton())
            save_adapter(adapted, weights, folder / "adapter", bool(pretrained.added_tokens))
            pretrained.save_tokenizer(folder / "adapter")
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
        pretrained.save_tokenizer(folder / "pretrained")


def _with_source(examples: Any, number: int) -> Any:
    """Held-out examples in the form that the `Mixture` gives those for training."""
    numbers: Any = [number] * len(examples)
    return StackDataset(examples, numbers)
