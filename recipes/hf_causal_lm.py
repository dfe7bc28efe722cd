"""Train a Hugging Face causal language model on text, tokens or chats, whole or with LoRA."""

import itertools
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import ConcatDataset, StackDataset

from launcher import Mean, Mixture, Refusal, frozen, notice
from launcher.values import Count, Fraction

from .corpus import IGNORED, spread
from .hf import batches
from .hf.base import PretrainedRecipe
from .hf.batches import Batch
from .hf.chunks import Score
from .hf.examples import Long, shown
from .hf.layouts import RecordParser
from .hf.logits import all_logits, learnt_part, log_probabilities
from .hf.lora import Lora
from .hf.pretrained import Pretrained
from .hf.records import Data
from .hf.sources import Source, checked_sources
from .hf.teacher import Distillation, check_same_tokens, is_of_teacher

_EVAL_EXAMPLES = 256  # of those that are held out from the training data


class CausalLM(PretrainedRecipe):
    """Trains `model`, a folder or a name on the hub, on `data` or on a mixture of `sources`.

    `prepare` tokenises the data into the cache. The loss is the mean cross-entropy over the learnt
    tokens: all of a text, a pair's completion, or the assistant's turns. With a `teacher`, it is
    the divergence from that model there. docs/reference/config.md describes each argument.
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
        teacher: str | None = None,
        distillation: Distillation | None = None,
    ) -> None:
        super().__init__(
            model, context, chat_template, packing, freeze, lora, revisions, from_scratch
        )
        self.distillation, self._teacher = distillation or Distillation(), None
        if teacher:
            commit = self.commits.get(teacher)
            self._teacher = Pretrained(teacher, None, commit, key="recipe.teacher")
        shared = {"subset": subset, "split": split, "columns": columns, "token_dtype": token_dtype}

        def source(key: str, given: Mapping[str, Any]) -> Source:
            own: dict[str, Any] = shared | dict(given)
            named = Data(key, own["data"], own["subset"], own["split"])
            named.revisions = self.commits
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
            self.sources[""].data.check_parts()
        self.evaluated = None
        if eval_data or eval_split:
            given = {"data": eval_data or data, "split": eval_split or split}
            self.evaluated = source("recipe.eval_data", given)
            if not eval_data:
                self.sources[""].data.check_apart_from(self.evaluated.data)
        self.held_out, self.held_out_by_file = held_out, held_out_by_file
        usual = None if self.evaluated else _EVAL_EXAMPLES
        self.eval_examples = usual if eval_examples == "auto" else eval_examples

    def check(self) -> None:
        super().check()
        if self._teacher:
            self._teacher.check_folder()
        elif self.distillation != Distillation():
            raise Refusal(
                "recipe.distillation.* has settings, but no teacher.\nAdd recipe.teacher."
            )
        if self.weights:
            Mixture(self.sources, self.weights)  # which refuses bad weights

    def prepare(self) -> None:
        super().prepare()
        if self._teacher:
            self._check_model(self._teacher)
            check_same_tokens(self._teacher, self.pretrained)
        elif not self.pretrained.traits.has_plain_loss:
            notice(
                f"the loss of {self.name} has terms besides the cross-entropy. One that balances "
                "experts does so in each micro-batch, so it depends on train.micro_batch_size and "
                "on the number of ranks."
            )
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
        if not (self.pretrained.traits.has_plain_loss or self._teacher):
            return batches.whole([each[0] for each in samples] if has_sources else samples)
        arrange = self.arranged
        return batches.with_sources(arrange, samples) if has_sources else arrange(samples)

    def weight(self, batch: Batch) -> float:
        targets = batch["labels"][:, 1:] if "labels" in batch else batch["targets"]
        return int((targets != IGNORED).sum())

    def learnt_stops(self) -> list[str]:
        return list(dict.fromkeys(t for each in self.sources.values() for t in each.turn_ends))

    # The models

    @frozen
    def teacher_model(self) -> Any:
        return self._teacher and self.distillation.build(self._teacher)

    def init_weights(self, module: nn.Module) -> None:
        (self._teacher if self._teacher and is_of_teacher(module) else self.pretrained).fill(module)

    def loss(self, model: nn.Module, batch: Batch) -> Any:
        if "labels" in batch:
            return model(**batch, use_cache=False).loss
        # A compiler would have to start again for each number of learnt tokens.
        if torch.compiler.is_compiling() and not (self._teacher or "sources" in batch):
            logits = all_logits(model, batch).float()
            return functional.cross_entropy(logits, batch["targets"].flatten())
        total, table = self.pretrained.logits.summed(model, batch, self._score(batch))
        if not (self._teacher or "sources" in batch):
            return total / len(table)
        means: dict[str, Tensor | Mean] = {"loss": total / len(table)}
        if self._teacher:
            means |= {"cross_entropy": table[:, 1].mean(), "kl": table[:, 2].mean()}
        for number, name in enumerate(self.sources if "sources" in batch else ()):
            is_its = learnt_part(batch, "sources") == number
            means[f"loss/{name}"] = Mean((table[:, 0] * is_its).sum() / is_its.sum(), is_its.sum())
        return means

    def _score(self, batch: Batch) -> Score:
        targets = learnt_part(batch)
        if self._teacher:
            of_teacher = self._teacher.logits.on_demand(self.teacher_model, batch)
            return self.distillation.score(of_teacher, targets)
        return lambda logits, rows: -log_probabilities(logits, targets[rows])[:, None]


def _with_source(examples: Any, number: int) -> Any:
    """Held-out examples in the form that the `Mixture` gives those for training."""
    numbers: Any = [number] * len(examples)
    return StackDataset(examples, numbers)
