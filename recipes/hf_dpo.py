"""Direct preference optimisation (Rafailov et al., 2023) of a Hugging Face language model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.values import Positive

from .hf import batches
from .hf.batches import Batch
from .hf.examples import Sample, shown
from .hf.logits import learnt_part
from .hf.post_training import PostTraining
from .hf.prompt_cache import Item
from .hf.prompts import preference_of


class DPO(PostTraining):
    """A sample is a prompt with a chosen and a rejected answer, and the loss is a mean over those.

    An answer's reward is `beta` times the log of how much likelier the model finds it than the
    reference does. The loss is that of a logistic regression on the two rewards' difference.
    """

    answer_columns = ("chosen", "rejected")
    convert = preference_of

    def __init__(self, beta: Positive = 0.1, **shared: Any) -> None:
        super().__init__(**shared)
        self.beta = beta

    def prepare(self) -> None:
        super().prepare()
        for name, answer in zip(self.answer_columns, _answers(self.train_data()[0]), strict=True):
            print(f"the first {name}, with [[what is compared]]:\n{shown(answer, self.tokenizer)}")

    def collate(self, samples: list[Item]) -> Batch:
        answers = [answer for sample in samples for answer in _answers(sample)]
        numbered = [(answer, number) for number, answer in enumerate(answers)]
        numbers = torch.arange(len(answers))
        return batches.with_sources(self.arranged, numbered) | {"answers": numbers}

    def loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        ratios = self.pretrained.logits.of_targets(model, batch) - self.of_reference(model, batch)
        is_in_answer = learnt_part(batch, "sources") == batch["answers"][:, None]
        chosen, rejected = self.beta * (ratios * is_in_answer).sum(1).view(-1, 2).T
        return {
            "loss": -functional.logsigmoid(chosen - rejected).mean(),
            "accuracy": (chosen > rejected).float().mean(),
            "margin": (chosen - rejected).mean(),
            "reward/chosen": chosen.mean(),
            "reward/rejected": rejected.mean(),
        }


def _answers(item: Item) -> list[Sample]:
    return [(torch.tensor(ids), torch.arange(len(ids)) >= item["start"]) for ids in item["ids"]]
