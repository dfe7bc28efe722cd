"""Group relative policy optimisation (Shao et al., 2024) of a Hugging Face language model."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from launcher import Mean, Refusal, context, rollout
from launcher.plugins import Factory
from launcher.values import Count, NonNegative, Positive

from .hf import batches
from .hf.generation import Generator, Sampling
from .hf.logits import learnt_part, log_probabilities
from .hf.post_training import PostTraining
from .hf.prompt_cache import Item
from .hf.prompts import prompt_of
from .hf.rewards import Rewards

_TEXTS_EVERY = 10  # steps


class GRPO(PostTraining):
    """A sample is a prompt, of which the model writes a group of `generations` completions.

    Each is pushed up or down by its advantage: how its reward compares with those of its group.
    The loss is a mean over all the completions' tokens.
    """

    convert = prompt_of

    def __init__(
        self,
        rewards: Mapping[str, Factory],
        reward_weights: Mapping[str, float] | None = None,
        generations: Count = 8,
        sampling: Sampling | None = None,
        updates: Count = 1,
        beta: NonNegative = 0.0,
        epsilon: Positive = 0.2,
        **shared: Any,
    ) -> None:
        if generations < 2:
            raise Refusal("recipe.generations must be at least 2, for rewards to be compared.")
        self.sampling = sampling or Sampling()
        self.reserved_tokens, self.has_reference = self.sampling.max_tokens, beta > 0
        super().__init__(**shared)
        self.rewards = Rewards(rewards, reward_weights or {})
        self.generations, self.updates = generations, updates
        self.beta, self.epsilon = beta, epsilon

    def prepare(self) -> None:
        super().prepare()
        print(f"the first prompt:\n{self.tokenizer.decode(self.train_data()[0]['ids'][0])!r}")

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.pretrained, self.sampling)

    def _adapted(self, base: Any) -> Any:
        base.generation_config = self.generator.config()
        return super()._adapted(base)

    def collate(self, samples: list[Item]) -> list[Item]:
        return samples

    @rollout(updates=lambda self: self.updates)
    def play(self, model: Any, items: list[Item]) -> dict[str, Any]:
        group = range(self.generations)
        prompts = [item["ids"][0] for item in items for _ in group]
        if context.is_estimate:
            completions = [[0] * self.sampling.max_tokens for _ in prompts]
        else:
            seeds = [(seed, number) for seed in context.sample_seeds for number in group]
            completions = self.generator(model, prompts, seeds)
        examples = [
            ((torch.tensor(prompt + own), torch.arange(len(prompt + own)) >= len(prompt)), number)
            for number, (prompt, own) in enumerate(zip(prompts, completions, strict=True))
        ]
        batch = batches.with_sources(self.arranged, examples)
        result: dict[str, Any] = {**batch, "advantages": torch.zeros(len(prompts)), "metrics": {}}
        if not (context.is_estimate or context.is_filler):
            result["advantages"], result["metrics"] = self._judge(items, completions)
        on_device = {name: tensor.to(model.device) for name, tensor in batch.items()}
        temperature = self.sampling.temperature
        if self.updates > 1:  # in a first update, the model is still the one that has generated
            result["old"] = self.pretrained.logits.of_targets(model, on_device, temperature)
        if self.beta:
            result["reference"] = self.of_reference(model, on_device, temperature)
        return result

    def _judge(self, items: list[Item], completions: list[list[int]]) -> tuple[Tensor, Any]:
        """Each completion's advantage, and the mean and the count of each metric."""
        advantages, values = [], defaultdict[str, list[float]](list)
        for number, item in enumerate(items):
            own = completions[number * self.generations :][: self.generations]
            texts = self.tokenizer.batch_decode(own, skip_special_tokens=True)
            rewards, metrics = self.rewards(item, own, texts)
            scored = rewards[~rewards.isnan()]
            spread = float(scored.std()) if len(scored) > 1 else 0.0
            advantages.append(((rewards - scored.mean()) / (spread + 1e-4)).nan_to_num())
            metrics |= {"reward": scored.tolist(), "reward_std": [spread]}
            metrics["completion_length"] = [len(each) for each in own]
            metrics["unfinished"] = [each[-1] not in self.generator.ends for each in own]
            for name, more in metrics.items():
                values[name] += more
            if number == 0 and (
                context.step % _TEXTS_EVERY == 0 or context.step in (1, context.total_steps)
            ):
                self._log_texts(item, texts, rewards.tolist())
        means = {name: (math.fsum(own) / len(own), len(own)) for name, own in values.items() if own}
        return torch.cat(advantages), means

    def _log_texts(self, item: Item, texts: list[str], rewards: list[float]) -> None:
        shown = [
            f"[reward {reward:.3g}] {text}" for reward, text in zip(rewards, texts, strict=True)
        ]
        context.log_text(
            "completions", "\n\n".join([self.tokenizer.decode(item["ids"][0]), *shown])
        )

    def weight(self, batch: dict[str, Any]) -> float:
        return len(batch["learnt"])

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        targets, advantages = learnt_part(batch), batch["advantages"][learnt_part(batch, "sources")]

        def score(logits: Tensor, rows: slice) -> Tensor:
            new = log_probabilities(logits / self.sampling.temperature, targets[rows])
            ratio = (new - (batch["old"][rows] if "old" in batch else new.detach())).exp()
            clipped = ratio.clamp(1 - self.epsilon, 1 + self.epsilon) * advantages[rows]
            gain = torch.minimum(ratio * advantages[rows], clipped)
            gap = batch["reference"][rows] - new if self.beta else torch.zeros_like(new)
            divergence = (gap.exp() - gap - 1) * ratio  # an unbiased estimate, as is its gradient
            is_clipped = (clipped < ratio * advantages[rows]).float()
            return torch.stack([self.beta * divergence - gain, divergence, is_clipped], 1)

        total, table = self.pretrained.logits.summed(model, batch, score)
        means: dict[str, Any] = {name: Mean(*pair) for name, pair in batch["metrics"].items()}
        means |= {"kl": table[:, 1].mean()} if self.beta else {}
        means |= {"clipped": table[:, 2].mean()} if self.updates > 1 else {}
        return means | {"loss": total / len(table)}
