"""Fine-tune a Hugging Face causal language model on text or JSON Lines."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from launcher import Recipe, Refusal
from launcher.cache import cached
from launcher.plugins import require
from launcher.text import existing_file, read_json_lines
from launcher.values import Count, Fraction

from .corpus import IGNORED, TokenFile, identity, spread, text_chunks
from .gpt import decay_matrices_only

_PIECE = 1 << 16  # characters of plain text that are tokenised at once
_NOT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]

Example = tuple[list[int], int]  # its tokens, and how many at the start are not to be learnt
Batch = dict[str, Tensor]


class Examples(Dataset[tuple[Tensor, int]]):
    """Tokenised examples in the cache, each with the length of its prompt."""

    def __init__(self, folder: Path, numbers: range) -> None:
        self.tokens = TokenFile(folder / "tokens", "<u4")
        self.index = TokenFile(folder / "index", "<i8")  # start, end and prompt length of each
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = 3 * self.numbers[index]
        start, end, prompt = self.index.read(row, row + 3).tolist()
        return self.tokens.read(start, end), prompt


class CausalLM(Recipe):
    """The last `held_out` of the examples is for evaluation, of which `eval_examples` are used."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | None = None,
        context: Count = 128,
        held_out: Fraction = 0.1,
        eval_examples: Count | None = 256,
    ) -> None:
        self.name = model
        self.data = None if data is None else existing_file("recipe.data", data)
        self.context = context
        self.held_out = held_out
        self.eval_examples = eval_examples

    def check(self) -> None:
        require("recipe=hf_causal_lm", "transformers", ">=4.51")
        is_path = self.name.startswith((".", "/", "~")) or Path(self.name).exists()
        if is_path and not Path(self.name, "config.json").expanduser().is_file():
            raise Refusal(
                f"recipe.model={self.name} is not a folder with a config.json.\n"
                "Give one that save_pretrained wrote, or a name on the Hugging Face hub."
            )
        if self.context < 2:
            raise Refusal("recipe.context must be at least 2: one token, and the next to predict.")

    def prepare(self) -> None:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(self._pretrained)
        if self.context > (most := getattr(config, "max_position_embeddings", self.context)):
            raise Refusal(f"{self.name} takes {most} tokens at most.\nUse recipe.context={most}.")
        if not len(self.train_data()):
            raise Refusal(
                f"{self.data} leaves no example to train on.\nAdd data, or lower recipe.held_out."
            )

    @cached_property
    def _pretrained(self) -> Path:
        """The model's folder. The hub is asked only if an earlier `prepare` has not fetched it."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder
        from huggingface_hub import snapshot_download

        for local in (True, False):
            try:
                patterns = [*_NOT_WEIGHTS, "*.safetensors"]
                folder = Path(
                    snapshot_download(
                        self.name,
                        allow_patterns=patterns,
                        ignore_patterns=["*/*"],
                        local_files_only=local,
                    )
                )
            except Exception as error:  # the hub's client has no common class for its errors
                problem = str(error).strip().splitlines()[0]
                continue
            if any(folder.glob("*.safetensors")):
                return folder
            problem = "it has no safetensors weights"
        raise Refusal(
            f"recipe.model={self.name} could not be fetched: {problem}\nCheck the name. For nodes "
            "without a network, first run `python -m launcher prepare` with the same overrides."
        )

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._pretrained)

    @cached_property
    def _folder(self) -> Path:
        files = sorted(path for pattern in _NOT_WEIGHTS for path in self._pretrained.glob(pattern))
        return cached("hf_causal_lm", [identity(self.data), self.context, *files], self._tokenise)

    def _tokenise(self, folder: Path) -> None:
        examples = self._records(self.data) if self.data and _is_json(self.data) else self._text()
        with (folder / "tokens").open("wb") as tokens, (folder / "index").open("wb") as index:
            end = 0
            for ids, prompt in examples:
                start, end = end, end + len(ids)
                tokens.write(np.array(ids, "<u4").tobytes())
                index.write(np.array([start, end, prompt], "<i8").tobytes())

    def _encode(self, text: str, first: bool) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [*self._opening, *ids] if first else ids

    @cached_property
    def _opening(self) -> list[int]:
        """The start-of-text token, for the models whose tokenizer adds one."""
        ids, start = self.tokenizer("a")["input_ids"], self.tokenizer.bos_token_id
        return [start] if ids[0] == start else []

    def _text(self) -> Iterator[Example]:
        pieces = enumerate(_pieces(text_chunks(self.data)))
        return self._windows(t for n, piece in pieces for t in self._encode(piece, first=n == 0))

    def _windows(self, ids: Iterable[int]) -> Iterator[Example]:
        """Windows that overlap by one token, so that every token after the first is learnt once."""
        stream = iter(ids)
        window = list(itertools.islice(stream, 1))
        while len(window := window[-1:] + list(itertools.islice(stream, self.context - 1))) > 1:
            yield window, 0

    def _records(self, path: Path) -> Iterator[Example]:
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        for line, record in read_json_lines(path):
            keys = ("prompt", "completion") if {"prompt", "completion"} & set(record) else ("text",)
            if not all(isinstance(record.get(key), str) for key in keys):
                raise Refusal(
                    f"{path}, line {line}: it needs {' and '.join(keys)} as text, and has "
                    f"{', '.join(record) or 'no keys'}.\n"
                    'Each line has "text", or "prompt" and "completion".'
                )
            if keys == ("text",):
                yield from self._windows(self._encode(record["text"], first=True) + end)
                continue
            prompt = self._encode(record["prompt"], first=True)
            ids = prompt + self._encode(record["completion"], first=False) + end
            if len(ids) > self.context:
                raise Refusal(
                    f"{path}, line {line}: it has {len(ids)} tokens, and recipe.context is "
                    f"{self.context}.\nRaise recipe.context, or shorten the example."
                )
            yield ids, len(prompt)

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        model: nn.Module = AutoModelForCausalLM.from_pretrained(self._pretrained)
        return model

    def parameter_groups(self, model: nn.Module) -> Iterable[dict[str, Any]]:
        return decay_matrices_only(model)

    def _split(self) -> tuple[range, range]:
        count = len(TokenFile(self._folder / "index", "<i8")) // 3
        cut = count - (max(1, round(count * self.held_out)) if self.held_out and count > 1 else 0)
        return range(cut), range(cut, count)

    def train_data(self) -> Examples:
        return Examples(self._folder, self._split()[0])

    def eval_data(self) -> Examples | None:
        numbers = spread(self._split()[1], self.eval_examples)
        return Examples(self._folder, numbers) if numbers else None

    def collate(self, samples: list[tuple[Tensor, int]]) -> Batch:
        """Padding goes on the right, where a causal model's real tokens cannot see it."""
        targets = [
            ids[1:].masked_fill(torch.arange(1, len(ids)) < p, IGNORED) for ids, p in samples
        ]
        return {
            "inputs": pad_sequence([ids[:-1] for ids, _ in samples], batch_first=True),
            "targets": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        }

    def weight(self, batch: Batch) -> float:
        return int((batch["targets"] != IGNORED).sum())

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(input_ids=batch["inputs"], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())

    def export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder / "pretrained")
        self.tokenizer.save_pretrained(folder / "pretrained")


def _is_json(path: Path) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    start = next(text_chunks(path), "").lstrip()
    return start.startswith(('{"text"', '{"prompt"', '{"completion"'))


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The text in pieces that end before a space, and do not depend on how the file was read."""
    rest = ""
    for chunk in chunks:
        rest += chunk
        while len(rest) > _PIECE:
            cut = rest.rfind(" ", 1, _PIECE)
            cut = cut if cut > 0 else _PIECE
            yield rest[:cut]
            rest = rest[cut:]
    yield rest
