"""`recipe.teacher`, against a loop over all the logits."""

import pytest
import torch
import transformers
from launcher.recipes.hf_causal_lm import CausalLM
from torch.nn import functional

from launcher import Refusal
from tests.hf import models
from tests.hf.post_training import RATE, STEPS, in_any_precision, job, weights_in
from tests.support.cells import over
from tests.support.results import update_error

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The teacher is another kind of model, with a padded embedding and capped logits."""
    student = models.save(tmp_path_factory.mktemp("student"), tie_word_embeddings=True)
    options = {"hidden_size": 24, "head_dim": 8, "final_logit_softcapping": 2.0}
    return student, models.save(tmp_path_factory.mktemp("teacher"), "gemma2", lacking=-4, **options)


def by_hand(pair):
    student, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, pair)
    examples, losses = models.examples(pair[0], pair[0] / "chats.jsonl"), []
    for step in range(STEPS):
        ours, theirs, targets = [], [], []
        for ids, learnt in (map(torch.tensor, each) for each in examples[4 * step :][:4]):
            ours.append(student(ids[None]).logits[0, :-1][learnt[1:]])
            theirs.append(teacher(ids[None]).logits[0, :-1, :-4][learnt[1:]].detach())
            targets.append(ids[1:][learnt[1:]])
        ours, theirs, targets = map(torch.cat, (ours, theirs, targets))
        tempered = (ours / 2).log_softmax(1), (theirs / 2).softmax(1)
        loss = 0.7 * 4 * functional.kl_div(*tempered, reduction="batchmean")
        loss += 0.3 * functional.cross_entropy(ours, targets)
        student.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        torch.optim.SGD(student.parameters(), RATE).step()
        losses.append(loss.item())
    return losses, student.state_dict()


@pytest.mark.matrix(but=["fsdp-16*cuda"])
@over(ranks=[2], keep=in_any_precision)
def test_distillation_matches_a_plain_loop(train, pair, cell, ranks):
    own = [f"recipe.teacher='{pair[1]}'", "recipe.distillation.weight=0.7", "train.batch_size=4"]
    own += ["recipe.distillation.temperature=2", "train.micro_batch_size=1", *cell.overrides()]
    run = train(*job("hf_causal_lm", pair[0], pair[0] / "chats.jsonl", *own), ranks=ranks)
    losses, expected = by_hand(pair)
    assert run.column("loss") == pytest.approx(losses, cell.tolerance)
    final, initial = weights_in(run.path / "pretrained"), weights_in(pair[0])
    assert run.weights.keys() <= expected.keys()
    assert update_error(final, {n: expected[n] for n in final}, initial) < 3 * cell.tolerance


@pytest.mark.cpu_only
def test_teacher_with_other_tokens_is_refused(pair, pretrained):
    with pytest.raises(Refusal, match=r"recipe.teacher=.* lacks the model's token"):
        CausalLM(str(pair[0]), teacher=str(pretrained)).prepare()
