"""A small GPT that learns a text one character at a time."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from launcher import Recipe, Refusal
from launcher.cache import cached
from launcher.text import existing_file
from launcher.values import Count, Fraction, Natural

from .corpus import IGNORED, TokenFile, identity, spread, text_chunks
from .gpt import GPT, decay_matrices_only


class Windows(Dataset[Tensor]):
    """`context + 1` characters from each start, padded where they would pass `end`."""

    def __init__(self, tokens: TokenFile, starts: Sequence[int], end: int, context: int) -> None:
        self.tokens = tokens
        self.starts = starts
        self.end = end
        self.length = context + 1

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Tensor:
        start = self.starts[index]
        window = self.tokens.read(start, min(start + self.length, self.end))
        missing = self.length - len(window)
        return functional.pad(window, (0, missing), value=IGNORED) if missing else window


class CharLM(Recipe):
    """Trains a GPT to predict the next character.

    The last `held_out` of the text is for evaluation, which uses `eval_characters` of it.
    """

    def __init__(
        self,
        text: str | None = None,
        layers: Count = 2,
        heads: Count = 4,
        width: Count = 96,
        context: Count = 32,
        dropout: Fraction = 0.0,
        held_out: Fraction = 0.1,
        eval_characters: Count | None = 200_000,
        sample_characters: Natural = 400,
    ) -> None:
        self.text = None if text is None else existing_file("recipe.text", text)
        self.layers = layers
        self.heads = heads
        self.width = width
        self.context = context
        self.dropout = dropout
        self.held_out = held_out
        self.eval_characters = eval_characters
        self.sample_characters = sample_characters

    def check(self) -> None:
        if self.width % self.heads:
            raise Refusal(
                f"recipe.width={self.width} does not divide into recipe.heads={self.heads}.\n"
                "Make the first a multiple of the second."
            )

    def prepare(self) -> None:
        if self._cut <= self.context:
            raise Refusal(
                f"{self.text} leaves {self._cut} characters to train on, and one window takes "
                f"{self.context + 1}.\n"
                "Use a longer text, or lower recipe.context or recipe.held_out."
            )

    @cached_property
    def _folder(self) -> Path:
        return cached("char_lm", [identity(self.text)], self._encode)

    def _encode(self, folder: Path) -> None:
        """Two passes over the text, so that it never has to fit in memory."""
        present = np.zeros(0x110000, bool)
        for chunk in text_chunks(self.text):
            present[_code_points(chunk)] = True
        alphabet = "".join(map(chr, np.flatnonzero(present)))
        numbers = (np.cumsum(present) - 1).astype(_dtype(alphabet))
        (folder / "alphabet.json").write_text(json.dumps(alphabet))
        with (folder / "tokens").open("wb") as file:
            for chunk in text_chunks(self.text):
                file.write(numbers[_code_points(chunk)].tobytes())

    @cached_property
    def alphabet(self) -> str:
        return str(json.loads((self._folder / "alphabet.json").read_text()))

    @cached_property
    def _tokens(self) -> TokenFile:
        return TokenFile(self._folder / "tokens", _dtype(self.alphabet))

    @property
    def _cut(self) -> int:
        return int(len(self._tokens) * (1 - self.held_out))

    def model(self) -> GPT:
        size = len(self.alphabet)
        return GPT(size, self.layers, self.heads, self.width, self.context, self.dropout)

    def parameter_groups(self, model: GPT) -> Iterable[dict[str, Any]]:
        return decay_matrices_only(model)

    def train_data(self) -> Windows:
        return Windows(self._tokens, range(self._cut - self.context), self._cut, self.context)

    def eval_data(self) -> Windows | None:
        end = len(self._tokens)
        every = range(self._cut, end - 1, self.context)  # each character is predicted once
        most = self.eval_characters and max(1, self.eval_characters // self.context)
        starts = spread(every, most)
        return Windows(self._tokens, starts, end, self.context) if starts else None

    def weight(self, batch: Tensor) -> float:
        return int((batch[:, 1:] != IGNORED).sum())

    def loss(self, model: GPT, batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1].clamp(min=0))
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def export(self, model: GPT, folder: Path) -> None:
        tokens = model.generate(self._tokens.read(0, 1).tolist(), self.sample_characters)
        sample = "".join(self.alphabet[token] for token in tokens)
        (folder / "sample.txt").write_text(sample + "\n", encoding="utf-8")
        (folder / "alphabet.json").write_text(json.dumps(self.alphabet))


def _code_points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _dtype(alphabet: str) -> str:
    return "u1" if len(alphabet) <= 1 << 8 else "<u2" if len(alphabet) <= 1 << 16 else "<u4"
