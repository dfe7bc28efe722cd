"""Tokenise data into the cache, and read the examples back."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from launcher import Refusal, notice

from ..corpus import TokenFile
from .layouts import BadRecord, Chat, RecordParser
from .records import Data, PlainText, Record
from .tokens import Encoder, Example, windows

Long = Literal["refuse", "drop", "cut"]
Sample = tuple[Tensor, Tensor]  # as an `Example`


@dataclass
class DataStats:
    """Counts and warnings from tokenising, which are cached with the tokens."""

    examples: int = 0
    tokens: int = 0
    cut: int = 0
    dropped: int = 0
    longest: int = 0  # of the pairs and chats, before any was cut
    first_long: str = ""  # where it is, and its length
    warnings: list[str] = field(default_factory=list)
    files: list[int] = field(default_factory=list)  # the examples of each file or data set
    turn_ends: list[str] = field(default_factory=list)  # the tokens that end the learnt turns

    def finish(self, folder: Path, context: int, long: Long) -> None:
        """Write them to the cache, unless examples that are too long are to be refused."""
        if self.first_long and long == "refuse":
            raise Refusal(
                f"{self.first_long}, and recipe.context is {context}. In all, "
                f"{self.dropped:,} of {self.examples + self.dropped:,} examples are too long.\n"
                f"Use recipe.context={self.longest}, recipe.long=drop or recipe.long=cut."
            )
        (folder / "tally.json").write_text(json.dumps(asdict(self)))

    def emit_notices(self, name: str) -> None:
        """Give notices of the examples that were cut or dropped, and of the data's warnings."""
        for warning in self.warnings:
            notice(f"{name} {warning}")
        if self.first_long:
            notice(
                f"of the examples in {name} that are longer than recipe.context, {self.cut:,} "
                f"were cut and {self.dropped:,} dropped. The longest has {self.longest:,} tokens."
            )


@dataclass
class TokenCacheWriter:
    """Tokenises data into a cache folder, which `Examples` then reads.

    Text is split into windows of `context` tokens. `long` decides about pairs and chats that are
    longer.
    """

    data: Data
    parser: RecordParser
    encoder: Encoder
    vocabulary: int
    context: int
    long: Long

    def __call__(self, folder: Path) -> None:
        stats = self._stats = DataStats()
        with (
            (folder / "tokens").open("wb") as tokens,
            (folder / "learnt").open("wb") as marks,
            (folder / "ends").open("wb") as ends,
        ):
            for items in self.data.by_file(self.parser.is_header):
                for ids, learnt in itertools.chain.from_iterable(map(self._examples, items)):
                    stats.examples += 1
                    stats.tokens += len(ids)
                    tokens.write(np.array(ids, "<u4").tobytes())
                    marks.write(bytes(learnt))
                    ends.write(stats.tokens.to_bytes(8, "little"))
                stats.files.append(stats.examples - sum(stats.files))
        stats.turn_ends = list(self.encoder.turn_ends)
        stats.warnings = [*self.parser.warnings, *self.encoder.warnings]
        for meaning, name in self.parser.unseen.items():
            raise Refusal(
                f"recipe.columns.{meaning}={name}, and no record of {self.data.name} has that "
                "column.\nCheck its spelling, and that the file's name ends in its format."
            )
        stats.finish(folder, self.context, self.long)

    def _examples(self, item: Record | PlainText) -> Iterator[Example]:
        encoder = self.encoder
        if isinstance(item, PlainText):
            return windows(encoder.stream(item.chunks), self.context)
        try:
            if tokens := self.parser.tokens_in(item.columns, self.vocabulary):
                ids, learnt = tokens
                if learnt is None:
                    return windows(ids, self.context)
                return self._fitted(Example(ids, learnt), item.where)
            parsed = self.parser(item.columns, bool(encoder.tokenizer.chat_template))
            if isinstance(parsed, str):
                return windows(encoder.text(parsed), self.context)
            example = encoder.chat(parsed) if isinstance(parsed, Chat) else encoder.pair(parsed)
        except BadRecord as error:
            raise Refusal(f"{item.where}: {error}") from None
        return self._fitted(example, item.where)

    def _fitted(self, example: Example, where: str) -> Iterator[Example]:
        stats, (ids, learnt), context = self._stats, example, self.context
        stats.longest = max(stats.longest, len(ids))
        if len(ids) <= context:
            yield example
            return
        stats.first_long = stats.first_long or f"{where}: it has {len(ids)} tokens"
        if self.long == "cut" and any(learnt[1:context]):
            stats.cut += 1
            yield Example(ids[:context], learnt[:context])
        else:
            stats.dropped += 1


class Examples(Dataset[Sample]):
    """The examples that a `TokenCacheWriter` has written; by default, all of them."""

    def __init__(self, folder: Path, numbers: Sequence[int] | None = None) -> None:
        self.folder = folder
        self._tokens = TokenFile(folder / "tokens", "<u4")
        self._learnt = TokenFile(folder / "learnt", "u1")
        self._ends = TokenFile(folder / "ends", "<i8")
        self.numbers = range(len(self._ends)) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Sample:
        start, end = span_of(self._ends, self.numbers[index])
        return self._tokens.read(start, end), self._learnt.read(start, end).bool()

    @cached_property
    def stats(self) -> DataStats:
        """The statistics of the whole cache folder, whichever examples this view has."""
        return DataStats(**json.loads((self.folder / "tally.json").read_text()))

    def divided(self, share: float, by_file: bool) -> tuple["Examples", "Examples"]:
        """Split into training and held-out examples: the last `share` of each file, or of all."""
        train, held_out = divided_numbers(self.stats.files, share, by_file)
        return self.only(train), self.only(held_out)

    def only(self, numbers: Sequence[int]) -> "Examples":
        return Examples(self.folder, numbers)

    def counts(self) -> str:
        """How many these examples are, with their tokens."""
        ends, numbers = np.fromfile(self.folder / "ends", "<i8"), np.asarray(self.numbers, int)
        starts, marks = np.r_[0, ends[:-1]], np.memmap(self.folder / "learnt", "u1", "r")
        tokens = learnt = 0
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
            own = marks[starts[run[0]] : ends[run[-1]]]
            tokens += len(own)
            firsts = marks[starts[run]]  # which nothing predicts
            learnt += int(np.count_nonzero(own) - np.count_nonzero(firsts))
        return f"{len(self):,} examples with {tokens:,} tokens, of which {learnt:,} are learnt"


def span_of(ends: TokenFile, number: int) -> tuple[int, int]:
    """Where a record starts and ends, given the file that has each record's end."""
    *_, start, end = 0, *ends.read(max(int(number) - 1, 0), int(number) + 1).tolist()
    return start, end


def divided_numbers(files: list[int], share: float, by_file: bool) -> tuple[Any, Any]:
    """The numbers of the examples to train on and to hold out, given how many each file has."""
    total = sum(files)
    sizes = files if by_file else [total]
    counts = [
        min(round(size * share), max(0, size - 1)) if by_file else round(size * share)
        for size in sizes
    ]
    if share and not any(counts) and total > 1:
        counts[max(range(len(sizes)), key=lambda n: (sizes[n], n))] = 1
    is_held_out = np.zeros(total, bool)
    for end, count in zip(itertools.accumulate(sizes), counts, strict=True):
        is_held_out[end - count : end] = total > 1
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def shown(example: Sample, tokenizer: Any) -> str:
    """An example as text, with what is learnt in double brackets."""
    ids, learnt = example
    learnt[0], pieces, count = False, [], 0  # nothing predicts the first token
    for is_learnt, run in itertools.groupby(learnt.tolist()):
        # Decoded from the start, since some tokenizers drop the space before a first token.
        before, count = tokenizer.decode(ids[:count]), count + len(list(run))
        piece = tokenizer.decode(ids[:count])[len(before) :]
        pieces.append(f"[[{piece}]]" if is_learnt else piece)
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda c: repr(c[0])[1:-1], "".join(pieces))
