"""One source of training data, with its part that is held out: records, text or token shards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

import launcher
from launcher import Refusal, TokenShards
from launcher.cache import cached
from launcher.plugins import suggest

from .examples import Examples, Long, Sample, TokenCacheWriter
from .layouts import RecordParser
from .pretrained import Pretrained
from .records import Data
from .tokens import Encoder

_OF_SOURCE = ("data", "weight", "subset", "split", "columns", "token_dtype")


class Windows(Dataset[Sample]):
    """Some windows of token shards, as examples in which every token is learnt."""

    def __init__(self, shards: TokenShards, numbers: Sequence[int], vocabulary: int) -> None:
        self.shards, self.numbers, self._vocabulary = shards, numbers, vocabulary

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Sample:
        ids = self.shards[self.numbers[index]]
        if not 0 <= ids.min() <= ids.max() < self._vocabulary:
            raise Refusal(
                f"the token shards have ids from {ids.min()} to {ids.max()}, and the model has "
                f"{self._vocabulary} tokens.\nCheck recipe.token_dtype, and that they are from the "
                "model's tokenizer."
            )
        return ids, torch.ones_like(ids, dtype=torch.bool)

    def only(self, numbers: Sequence[int]) -> "Windows":
        return Windows(self.shards, numbers, self._vocabulary)

    def counts(self) -> str:
        return f"{len(self):,} windows of {self.shards.length:,} tokens"


@dataclass
class Source:
    """Turns what one config key names into examples."""

    data: Data
    pretrained: Pretrained
    context: int
    long: Long
    columns: Mapping[str, str]
    token_dtype: str | None

    def examples(self) -> Examples | Windows:
        """All of them. Records and text are tokenised into the cache on first use."""
        if shards := self.data.token_shards:
            windows = TokenShards(shards, self.context, self.token_dtype, overlap=1)
            return Windows(windows, range(len(windows)), self.pretrained.vocabulary)

        def tokenise(folder: Path) -> None:
            encoder = Encoder(lambda: self.pretrained.tokenizer, self.context)
            parts = (self.data, RecordParser(self.columns), encoder, self.pretrained.vocabulary)
            TokenCacheWriter(*parts, self.context, self.long)(folder)

        settings = [launcher.__version__, dict(self.columns), self.context, self.long]
        inputs = [*self.data.identity, *settings, *self.pretrained.tokenizer_files]
        return Examples(cached("hf_examples", inputs, tokenise))

    def check(self) -> None:
        """Tokenise, give the data's notices, and refuse data that has nothing to learn from."""
        if isinstance(examples := self.examples(), Examples):
            examples.stats.emit_notices(self.data.name)
        if not len(examples):
            raise Refusal(
                f"{self.data.name} has no example that fits.\nAdd data, or raise recipe.context."
            )

    @property
    def turn_ends(self) -> list[str]:
        """The tokens at which its chats teach the model to stop."""
        examples = self.examples()
        return examples.stats.turn_ends if isinstance(examples, Examples) else []

    def divided(self, share: float, by_file: bool, most: int | None) -> tuple[Any, Any]:
        """The examples to train on, and the last `share` of them, which are held out.

        Of token shards no more are held out than the `most` that are evaluated.
        """
        if isinstance(whole := self.examples(), Examples):
            return whole.divided(share, by_file)
        wanted = max(round(len(whole) * share), bool(share))
        end = len(whole) - min(wanted, most or wanted, len(whole) - 1)
        return whole.only(whole.numbers[:end]), whole.only(whole.numbers[end:])


def checked_sources(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The entries of `recipe.sources` that are not null."""
    entries = {str(name): entry for name, entry in given.items() if entry is not None}
    for name, entry in entries.items():
        key = f"recipe.sources.{name}"
        if not (isinstance(entry, Mapping) and entry.get("data") and "weight" in entry):
            raise Refusal(
                f"{key} needs its data and its weight.\nWrite +{key}.data=FILES +{key}.weight=0.5"
            )
        for unknown in (each for each in entry if each not in _OF_SOURCE):
            raise Refusal(
                f"{key}.{unknown} is not a key of a source.\n"
                + suggest(unknown, _OF_SOURCE, f"{key}.")
            )
    return entries
