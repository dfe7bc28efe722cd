"""A resume refuses data that has changed, and accepts data that has not."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from launcher import Refusal
from launcher.data.checksums import Digest
from tests.hazards import using
from tests.recipes import Line, points
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

ARGUMENTS = ["train.steps=9", "train.batch_size=4"]


class SampleStream(IterableDataset):
    def __init__(self, recipe):
        self.recipe = recipe

    def __iter__(self):
        return map(self.recipe.sample, range(self.recipe.size))


class Changing(Line):
    """Its samples depend on the step, on the seeded generators and, if asked, on one of its own."""

    def __init__(self, stream=False, size=28, vocabulary=0, noise=0.0, unseeded=False):
        super().__init__(size=size)
        self.stream, self.vocabulary, self.noise, self.unseeded = (
            stream,
            vocabulary,
            noise,
            unseeded,
        )

    def sample(self, index):
        x, y, _ = points(28)[index]
        x = (
            x * (1 + self.noise)
            + torch.rand(())
            + self.step
            + self.unseeded * random.SystemRandom().random()
        )
        return x, y, torch.tensor(index + self.vocabulary)

    __getitem__ = sample

    def __len__(self):
        return self.size

    def train_data(self):
        return SampleStream(self) if self.stream else self


def stop(train, *settings):
    return train(*using(Changing), *ARGUMENTS, *settings, stop_after=5)


def resume(train, run, *settings, **options):
    return train(*using(Changing), *ARGUMENTS, *settings, resume=run, **options)


@pytest.mark.parametrize("kind", ["+recipe.stream=false", "+recipe.stream=true"])
def test_resume_refuses_changed_samples_unless_check_data_is_off(train, kind):
    run = stop(train, kind)
    config = (run.path / ".hydra" / "config.yaml").read_text()
    for change in ("+recipe.vocabulary=1", "+recipe.noise=0.01"):
        with pytest.raises(
            Refusal, match=r"^the training data has changed .* samples that it remembers"
        ):
            resume(train, run, kind, change, "train.workers=1")
    assert (run.path / ".hydra" / "config.yaml").read_text() == config
    unchecked = resume(train, run, kind, "+recipe.vocabulary=1", "checkpoint.check_data=false")
    assert unchecked.record["state"] == "completed"


@pytest.mark.parametrize("kind", ["+recipe.stream=false", "+recipe.stream=true"])
def test_resume_accepts_the_same_samples_on_other_ranks_or_with_other_rounding(train, kind):
    whole = train(*using(Changing), *ARGUMENTS, kind)
    assert_identical(resume(train, stop(train, kind), kind).weights, whole.weights)
    run = resume(train, stop(train, kind), kind, "+recipe.noise=1e-6", ranks=2)
    assert (run.record["state"], run.record["notices"]) == ("completed", [])


@pytest.mark.parametrize("length", ["train.steps=9", "train.epochs=1"])
def test_stream_that_now_ends_before_the_checkpoint_is_refused(train, length):
    run = stop(train, "+recipe.stream=true", length)
    with pytest.raises(Refusal, match="had read 20 samples, and it now ends after 18"):
        resume(train, run, "+recipe.stream=true", "+recipe.size=18", length)


@pytest.mark.parametrize("kind", ["+recipe.stream=false", "+recipe.stream=true"])
def test_data_with_randomness_of_its_own_resumes_with_a_notice(train, kind):
    run = resume(train, stop(train, kind, "+recipe.unseeded=true"), kind, "+recipe.unseeded=true")
    assert run.record["state"] == "completed" and "of their own" in run.record["notices"][0]


@given(
    st.lists(st.integers(0, 50_000), min_size=1, max_size=40),
    st.lists(st.floats(width=32)),
    st.data(),
)
def test_digest_survives_json_and_detects_a_changed_token(tokens, reals, data):
    def digest():
        return Digest.of({"tokens": torch.tensor(tokens), "reals": torch.tensor(reals), "id": "a"})

    stored = Digest(*json.loads(json.dumps(digest(), allow_nan=False)))
    assert stored.matches(digest())
    tokens[data.draw(st.integers(0, len(tokens) - 1))] += 1
    assert not stored.matches(digest())
