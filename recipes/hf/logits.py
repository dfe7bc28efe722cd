"""Run a language model on a batch, and score the learnt tokens without holding all the logits."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .added_rows import weight_of
from .batches import Batch
from .chunks import Score, compute_dtype, scores_in_chunks
from .packing import assuming_packing
from .probe import ModelTraits, adjusted, logits_only_at


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return -functional.cross_entropy(logits, tokens, reduction="none")


def learnt_part(batch: Batch, name: str = "targets") -> Tensor:
    """The values of the learnt tokens, in the order in which a `Score` gets those."""
    return batch[name].flatten()[batch["learnt"]]


@dataclass(frozen=True)
class Logits:
    """For the models of one config. A `Score` gets the fp32 logits of the batch's learnt tokens.

    They are computed in chunks, unless the model does more with them than `adjusted` knows, or its
    head has an adapter or is split.
    """

    traits: ModelTraits
    config: Any

    def summed(self, model: Any, batch: Batch, score: Score) -> tuple[Tensor, Tensor]:
        """The sum of the scores' first column, and all the scores without their gradient."""
        table = self._scores(model, batch, score, is_summed=True)
        return table[:, 0].sum(), table.detach()

    def of_targets(self, model: Any, batch: Batch, temperature: float = 1.0) -> Tensor:
        """The log-probability of each learnt token."""
        targets = learnt_part(batch)

        def score(logits: Tensor, rows: slice) -> Tensor:
            tempered = logits if temperature == 1 else logits / temperature
            return log_probabilities(tempered, targets[rows])[:, None]

        return self._scores(model, batch, score, is_summed=False)[:, 0]

    @torch.no_grad()
    def on_demand(self, model: Any, batch: Batch) -> Callable[[slice], Tensor]:
        """For a frozen model: a function that gives the logits of a slice of the learnt tokens."""
        if not self._can_chunk(model):
            return self._whole(model, batch).__getitem__
        head, kept = model.get_output_embeddings(), []

        def keep(hidden: Tensor) -> Tensor:
            kept.append(hidden)
            return hidden[:, :1]

        _with_head(model, batch, keep)
        dtype = compute_dtype(head.weight)
        hidden, *weights = (t.to(dtype) for t in (kept[0], head.weight, head.bias) if t is not None)
        return lambda rows: adjusted(functional.linear(hidden[rows], *weights).float(), self.config)

    def _scores(self, model: Any, batch: Batch, score: Score, is_summed: bool) -> Tensor:
        if not self._can_chunk(model):
            return score(self._whole(model, batch), slice(None))
        head = model.get_output_embeddings()

        def of_raw(logits: Tensor, rows: slice) -> Tensor:
            return score(adjusted(logits.float(), self.config), rows)

        def in_chunks(hidden: Tensor) -> Tensor:
            return scores_in_chunks(hidden, weight_of(head), head.bias, of_raw, is_summed)

        return _with_head(model, batch, in_chunks)

    def _can_chunk(self, model: Any) -> bool:
        head = model.get_output_embeddings()
        is_plain = type(head) is nn.Linear and not hasattr(head.weight, "placements")
        return self.traits.can_chunk and is_plain and not torch.compiler.is_compiling()

    def _whole(self, model: Any, batch: Batch) -> Tensor:
        selects = self.traits.can_select and not torch.compiler.is_compiling()
        with logits_only_at(model, batch["learnt"]) if selects else nullcontext():
            logits = all_logits(model, batch)
        return (logits if selects else logits[batch["learnt"]]).float()


def all_logits(model: Any, batch: Batch) -> Tensor:
    """With a row for each place of the flattened batch."""
    positions = {"position_ids": batch["positions"]} if "positions" in batch else {}
    with assuming_packing(bool(positions)):
        logits: Tensor = model(input_ids=batch["inputs"], use_cache=False, **positions).logits
    return logits.flatten(0, 1)


def _with_head(model: Any, batch: Batch, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Run the model with `function` in place of its head, on the learnt tokens' hidden states.

    It runs inside the head's call, where an engine has gathered the head's weight. The result is
    taken as it leaves that call, since the model may go on to treat it as logits.
    """
    head, results = model.get_output_embeddings(), []
    own = vars(head).get("forward")

    def take(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        results.append(output)
        return output.clone()

    head.forward = lambda hidden: function(hidden[0])[None]
    try:
        with logits_only_at(model, batch["learnt"]), head.register_forward_hook(take):
            all_logits(model, batch)
    finally:
        del head.forward
        if own:
            head.forward = own
    result: Tensor = results[0][0]
    return result
