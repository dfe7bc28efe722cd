"""What `hf_dpo` and `hf_grpo` share: their records, and the reference that holds the model back."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from launcher import Refusal, frozen, notice
from launcher.values import Count, Fraction

from ..corpus import spread
from .base import PretrainedRecipe
from .batches import Batch
from .examples import Long
from .lora import without_adapters
from .prompt_cache import Convert, Items, ItemSource
from .prompts import PromptParser
from .records import Data

_DROPOUT = re.compile("dropout|pdrop|layerdrop")


class PostTraining(PretrainedRecipe):
    """The model has no dropout, so that it differs from its reference only by what it has learnt.

    docs/reference/config.md describes each argument.
    """

    answer_columns: ClassVar[tuple[str, ...]] = ()
    convert: ClassVar[Convert]
    has_reference = True
    reserved_tokens = 0  # of `context`, for what is to be generated

    def __init__(
        self,
        data: str | list[str] | None = None,
        held_out: Fraction = 0.1,
        eval_examples: Count | None = 256,
        eval_data: str | list[str] | None = None,
        subset: str | None = None,
        split: str = "train",
        eval_split: str | None = None,
        columns: Mapping[str, str | None] | None = None,
        long: Long = "refuse",
        **model: Any,
    ) -> None:
        super().__init__(**model)
        if not data:
            raise Refusal(
                "this recipe needs data.\nAdd recipe.data=FILE, or a data set's name on the hub."
            )
        parser = PromptParser(columns or {}, self.answer_columns)

        def source(key: str, given: str | list[str], part: str) -> ItemSource:
            (named := Data(key, given, subset, part)).revisions = self.commits
            sizes = self.context, self.reserved_tokens
            return ItemSource(named, self.pretrained, parser, type(self).convert, *sizes, long)

        self.source, self.evaluated = source("recipe.data", data, split), None
        self.source.data.check_parts()
        if eval_data or eval_split:
            self.evaluated = source("recipe.eval_data", eval_data or data, eval_split or split)
            if not eval_data:
                self.source.data.check_apart_from(self.evaluated.data)
        self.held_out, self.eval_examples = 0 if self.evaluated else held_out, eval_examples

    def prepare(self) -> None:
        super().prepare()
        if not self.pretrained.traits.has_plain_loss:
            notice(f"the loss of {self.name} has terms for its experts, which are left out here.")
        for source in filter(None, [self.source, self.evaluated]):
            (items := source.items()).stats.emit_notices(source.data.name)
            if not len(items):
                raise Refusal(
                    f"{source.data.name} has no example that fits.\n"
                    "Add data, or raise recipe.context."
                )
        held_out = len(self.eval_data() or ())
        print(f"{self.source.data.name}: {len(self.train_data()):,} records, {held_out:,} held out")

    def train_data(self) -> Items:
        return self.source.items().divided(self.held_out)[0]

    def eval_data(self) -> Items | None:
        own = self.evaluated
        items = own.items() if own else self.source.items().divided(self.held_out)[1]
        return items.only(spread(items.numbers, self.eval_examples)) if len(items) else None

    def learnt_stops(self) -> list[str]:
        return self.source.items().stats.turn_ends

    def _adapted(self, base: Any) -> Any:
        for module in base.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for holder in (module, getattr(module, "config", module)):  # where its code looks
                values = vars(holder)
                rates = (n for n, value in values.items() if isinstance(value, float))
                values.update({name: 0.0 for name in rates if _DROPOUT.search(name)})
        return super()._adapted(base)

    @frozen
    def reference(self) -> Any:
        """Under LoRA, the model with its adapter off serves, unless rows of its tables train."""
        trains_rows = self.pretrained.added_tokens and self.lora.train_added_tokens
        is_own = self.lora.rank and not trains_rows
        return self.pretrained.build() if self.has_reference and not is_own else None

    @torch.no_grad()
    def of_reference(self, model: Any, batch: Batch, temperature: float = 1.0) -> Tensor:
        """The reference's log-probability of each learnt token."""
        if self.reference is not None:
            return self.pretrained.logits.of_targets(self.reference, batch, temperature)
        with without_adapters(model):
            return self.pretrained.logits.of_targets(model, batch, temperature)

    def check(self) -> None:
        super().check()
        if self.pretrained.from_scratch:
            raise Refusal("this recipe needs a trained model.\nLeave recipe.from_scratch out.")
