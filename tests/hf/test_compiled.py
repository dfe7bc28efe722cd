"""The post-training recipes under `train.compile`."""

import pytest

from tests.hf import models, post_training
from tests.hf.post_training import CHATS, PROMPTS, job, weights_in, written
from tests.support.results import update_error

pytestmark = [pytest.mark.slow, pytest.mark.matrix, pytest.mark.cpu_only]

REWARDED = [f"recipe.rewards.even._target_={post_training.__name__}.evenness", "recipe.beta=0.1"]
REWARDED += ["recipe.generations=2", "recipe.sampling.max_tokens=6"]
TEXTS = [{"messages": each["prompt"] + each["chosen"]} for each in CHATS]


@pytest.mark.parametrize("recipe", ["hf_dpo", "hf_grpo", "hf_causal_lm"])
def test_compiling_changes_no_update(train, tmp_path, recipe):
    (tmp_path / "student").mkdir(), (tmp_path / "teacher").mkdir()
    model = models.save(tmp_path / "student", tie_word_embeddings=True)
    teacher = f"recipe.teacher='{models.save(tmp_path / 'teacher')}'"
    given = {"hf_dpo": (CHATS, []), "hf_grpo": (PROMPTS, REWARDED)}
    records, own = given.get(recipe, (TEXTS, [teacher]))
    own = job(recipe, model, written(tmp_path, records), "train.batch_size=4", *own)
    runs = train(*own, "train.compile=true", "strategy=fsdp", ranks=2), train(*own)
    final = (weights_in(run.path / "pretrained") for run in runs)
    assert update_error(*final, weights_in(model)) < 1e-4
