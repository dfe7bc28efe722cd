"""Sample completions with transformers' `generate`, each from a seed of its own.

`generate` draws for all rows from one generator, so a row's tokens would depend on the others in
its micro-batch. Here it decodes greedily, after a logits processor has made each row's draw.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from launcher.values import Count, Fraction, Positive

from .pretrained import Pretrained


@dataclass(frozen=True)
class Sampling:
    """The `recipe.sampling.*` keys. The model's own settings for generation are not used."""

    max_tokens: Count = 256
    temperature: Positive = 1.0
    top_k: Count | None = None
    top_p: Fraction = 1.0


class Generator:
    """Generates from the models of one `Pretrained`, until any of its end tokens."""

    def __init__(self, pretrained: Pretrained, sampling: Sampling) -> None:
        ends = [*pretrained.stops(), pretrained.tokenizer.eos_token_id]
        self.ends = [each for each in dict.fromkeys(ends) if each is not None]
        self._padding, self._sampling = (self.ends or [0])[0], sampling
        self._vocabulary = pretrained.vocabulary

    def config(self) -> Any:
        """The model must have this as its own, or `generate` would add penalties from that."""
        from transformers import GenerationConfig

        tokens = {"eos_token_id": self.ends or None, "pad_token_id": self._padding}
        return GenerationConfig(max_new_tokens=self._sampling.max_tokens, use_cache=True, **tokens)

    def __call__(
        self, model: Any, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]]
    ) -> list[list[int]]:
        """A completion of each prompt, with its end token if it has reached one."""
        import transformers

        sampling, device = self._sampling, model.device
        width = max(map(len, prompts))
        ids = torch.tensor([[self._padding] * (width - len(each)) + each for each in prompts])
        is_real = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
        processors = transformers.LogitsProcessorList()
        if sampling.temperature != 1:
            processors.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
        if sampling.top_k:
            processors.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            processors.append(transformers.TopPLogitsWarper(sampling.top_p))
        processors.append(SeededDraw(seeds, self._vocabulary))
        result = model.generate(
            input_ids=ids.to(device),
            attention_mask=is_real.to(device),
            logits_processor=processors,
            synced_gpus=False,  # which it would turn on by itself under a sharding engine
        )
        return list(map(self._until_end, result[:, width:].tolist()))

    def _until_end(self, tokens: list[int]) -> list[int]:
        last = next((n for n, token in enumerate(tokens) if token in self.ends), len(tokens))
        return tokens[: last + 1]


class SeededDraw:
    """A logits processor that draws each row's next token, and rules out all others.

    The largest of the logits plus Gumbel noise is an exact sample, and rounding rarely changes it.
    The noise is drawn on the host, so it is the same on any device. To keep it small, the tokens
    form a square: one draw chooses a line of it, and another a token in that line.
    """

    def __init__(self, seeds: Sequence[Sequence[int]], vocabulary: int) -> None:
        self._generators = [np.random.default_rng(list(each)) for each in seeds]
        self._side = math.isqrt(vocabulary - 1) + 1

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        side, rows = self._side, torch.arange(len(scores), device=scores.device)
        drawn = np.array([each.gumbel(size=(2, side)) for each in self._generators], np.float32)
        noise = torch.from_numpy(drawn).to(scores.device, non_blocking=True)
        padded = functional.pad(scores.float(), (0, side * side - scores.shape[1]), value=-math.inf)
        square = padded.view(-1, side, side)
        line = (square.logsumexp(2) + noise[:, 0]).argmax(1)
        token = line * side + (square[rows, line] + noise[:, 1]).argmax(1)
        return torch.full_like(scores, -math.inf).scatter_(1, token[:, None], 0.0)
