"""Probe a model with a few forward passes, for properties that its config does not state."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class ModelTraits(NamedTuple):
    """The properties of a model that the recipe may rely on."""

    is_causal: bool  # no position sees a later one
    has_plain_loss: bool  # its own loss is the cross-entropy, with no other term
    can_select: bool  # `logits_only_at` works
    can_pack: bool  # restarting the positions keeps the examples of one row apart
    can_chunk: bool  # its logits are those of a linear head, `adjusted`


def adjusted(logits: Tensor, config: Any) -> Tensor:
    """What a config says is done to the head's output, as in Cohere, Granite and Gemma 2."""
    config = config.get_text_config()
    scale, divisor = (getattr(config, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
    logits = logits if scale == divisor else logits * (scale / divisor)
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


def logits_only_at(model: Any, places: Tensor) -> AbstractContextManager[Any]:
    """Inside the block, the model computes logits only at `places` of the flattened batch.

    Logits are most of a small model's activations, and prompts and padding need none.
    """

    def select(head: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (inputs[0].flatten(0, 1).index_select(0, places)[None],)

    handle: AbstractContextManager[Any] = model.get_output_embeddings().register_forward_pre_hook(
        select
    )
    return handle


@torch.no_grad()
def probe_model(model: Any) -> ModelTraits:
    count = model.get_input_embeddings().weight.shape[0]
    a, b, c = torch.randint(count, (3, 1, 8), generator=torch.Generator().manual_seed(0))
    ab, ac, cb = (torch.cat(pair, 1) for pair in ((a, b), (a, c), (c, b)))

    def logits(ids: Tensor, **options: Any) -> Tensor:
        result: Tensor = model(input_ids=ids, use_cache=False, **options).logits[0]
        return result

    def packs() -> bool:
        positions = torch.arange(8).repeat(1, 2)
        after_a, after_c = (logits(ids, position_ids=positions)[8:] for ids in (ab, cb))
        return _agree(after_a, after_c) and _agree(after_a, logits(b), 1e-3)

    def selects() -> bool:
        with logits_only_at(model, places := torch.tensor([1, 5, 6])):
            selected = logits(ab)
        return _agree(selected, logits(ab)[places], 1e-3)

    def chunks() -> bool:
        head, calls = model.get_output_embeddings(), []
        large = torch.linspace(-50, 50, 16 * head.out_features).view(1, 16, -1)

        def replace(*call: Any) -> Tensor:
            calls.append(call)
            return large.clone()

        with head.register_forward_hook(replace):
            is_known = _agree(logits(ab), adjusted(large[0], model.config))
        with head.register_forward_hook(lambda *call: call[2][..., :2]):
            logits(ab)  # the model must bear a result that is not the vocabulary's width
        return is_known and len(calls) == 1

    def adds_terms() -> bool:
        output = model.train()(input_ids=ab, labels=ab, use_cache=False)
        scores, labels = output.logits[0].float(), ab[0]
        # The decoders of a few translation models expect labels that have been shifted already.
        pairs = ((scores[:-1], labels[1:]), (scores, labels))
        return not any(_agree(output.loss, functional.cross_entropy(*pair)) for pair in pairs)

    model.eval()
    is_causal = _agree(logits(ab)[:8], logits(ac)[:8])
    can_select, can_pack = _holds(selects), _holds(packs)
    can_chunk = can_select and _holds(chunks)
    return ModelTraits(is_causal, not _holds(adds_terms), can_select, can_pack, can_chunk)


def _agree(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first - second).abs().max() <= tolerance * first.abs().max())


def _holds(claim: Callable[[], bool]) -> bool:
    try:
        return claim()
    except Exception:  # a model that lacks the ability may fail in any way
        return False
