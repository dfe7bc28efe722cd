"""Distillation: the teacher of `hf_causal_lm`, and the loss that draws the model towards it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher import Refusal
from launcher.values import Fraction, Positive

from .chunks import Score
from .pretrained import Pretrained

_OF_TEACHER = "is_of_teacher"  # on each of its modules


@dataclass(frozen=True)
class Distillation:
    """The `recipe.distillation.*` keys."""

    weight: Fraction = 1.0  # of the divergence. The cross-entropy on the data has the rest.
    temperature: Positive = 1.0
    dtype: Literal["float32", "bfloat16"] = "float32"  # in which the teacher is kept

    def build(self, teacher: Pretrained) -> Any:
        model = teacher.build()
        for module in model.modules():
            vars(module)[_OF_TEACHER] = True
        for weight in model.parameters():  # and not the buffers, such as rotary frequencies
            weight.data = weight.data.to(getattr(torch, self.dtype))
        return model

    def score(self, of_teacher: Callable[[slice], Tensor], targets: Tensor) -> Score:
        """Gives each token's loss, cross-entropy, and divergence KL(teacher || model)."""

        def score(logits: Tensor, rows: slice) -> Tensor:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.weight < 1):
                entropy = functional.cross_entropy(logits, targets[rows], reduction="none")
            theirs = of_teacher(rows)
            width = min(logits.shape[1], theirs.shape[1])  # embeddings are padded differently
            ours, theirs = (
                (each[:, :width] / self.temperature).log_softmax(1) for each in (logits, theirs)
            )
            divergence = (theirs.exp() * (theirs - ours)).sum(1)
            # The square keeps the gradient's size the same at any temperature.
            loss = self.weight * self.temperature**2 * divergence + (1 - self.weight) * entropy
            return torch.stack([loss, entropy, divergence], 1)

        return score


def is_of_teacher(module: nn.Module) -> bool:
    return _OF_TEACHER in vars(module)


def check_same_tokens(teacher: Pretrained, student: Pretrained) -> None:
    """The two are compared token by token, so an id must mean the same to both."""
    if teacher.has_tokenizer and student.has_tokenizer:
        theirs, ours = teacher.tokenizer.get_vocab(), student.tokenizer.get_vocab()
        found = (token for token, number in ours.items() if theirs.get(token) != number)
        unlike = [f"lacks the model's token {token!r}, or has another id for it" for token in found]
    else:
        unlike = ["has another number of tokens"] * (teacher.vocabulary != student.vocabulary)
    if unlike:
        raise Refusal(
            f"recipe.teacher={teacher.name} {min(unlike)}.\n"
            "Use a teacher with the same tokenizer, such as a larger model of the same family."
        )
