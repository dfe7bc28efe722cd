"""Losses over chunks of tokens: the same as over all logits, in a fraction of the memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launcher.recipes.hf import batches, chunks
from launcher.recipes.hf.logits import all_logits, learnt_part, log_probabilities
from launcher.recipes.hf.pretrained import Pretrained
from torch.nn import functional

from tests.hf import models


@given(st.integers(1, 100), st.booleans(), st.booleans(), st.booleans())
def test_scores_and_gradients_are_those_of_all_logits(tokens, is_summed, has_bias, learns):
    torch.manual_seed(tokens)
    hidden, weight = (
        torch.randn(tokens, 5).requires_grad_(),
        torch.randn(9, 5).requires_grad_(learns),
    )
    bias = torch.randn(9).requires_grad_(learns) if has_bias else None
    targets = torch.randint(9, (tokens,))
    factors = torch.full([tokens], 0.3) if is_summed else torch.randn(tokens)
    trained = [each for each in (hidden, weight, bias) if each is not None and each.requires_grad]

    def score(logits, rows):
        return torch.stack([log_probabilities(logits, targets[rows]), logits.amax(1)], 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(chunks.ELEMENTS, "cpu", 1)
        ours = chunks.scores_in_chunks(hidden, weight, bias, score, is_summed)
        whole = score(functional.linear(hidden, weight, bias), slice(None))
        torch.testing.assert_close(ours, whole)
        gradients = (torch.autograd.grad(each[:, 0] @ factors, trained) for each in (ours, whole))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("is_summed", [True, False])
def test_no_more_than_a_few_chunks_are_held(is_summed):
    hidden, weight = torch.randn(2000, 8).requires_grad_(), torch.randn(2**15, 8).requires_grad_()
    growth = models.growth()
    scores = chunks.scores_in_chunks(
        hidden, weight, None, lambda logits, _: logits.logsumexp(1, True), is_summed
    )
    scores.sum().backward()
    assert growth() < 4 * 2000 * 2**15  # one copy of all logits, of which a plain pass has four


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 8}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("phi", {}),
    ],
)
def test_what_a_model_does_to_its_logits_is_done_to_each_chunk(tmp_path, kind, options):
    pretrained = Pretrained(str(models.save(tmp_path, kind, **options)), None)
    assert pretrained.traits.can_chunk
    model, ids = pretrained.whole().eval(), torch.arange(5, 14)
    batch = batches.padded([(ids, ids > 7), (ids[:4], ids[:4] > 0)])
    expected = log_probabilities(all_logits(model, batch)[batch["learnt"]], learnt_part(batch))
    torch.testing.assert_close(pretrained.logits.of_targets(model, batch), expected)
