"""A sweep's jobs get the configs that Hydra would compose for each."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.base.errors import Refusal
from launcher.config.resolving import resolve
from launcher.config.variants import SweepComposer
from tests.support.ranks import composer

pytestmark = pytest.mark.slow

VALUES = {
    "seed": ["0", "7", "1e3"],
    "train.steps": ["5", "null", "20"],
    "optimizer.lr": ["1e-3", "0.10", "${train.clip_norm}"],
    "optimizer.betas": ["[0.9,0.95]", "null"],
    "optimizer.betas.0": ["0.5", "0.6"],
    "optimizer": ["adamw", "sgd"],
    "precision": ["16", "bf16"],
    "+recipe.tag": ["1.10", "a b", "'x,y'", "${seed}", "${hydra:job.override_dirname}", "{a:1}"],
    "++recipe.tag": ["2.50", "true"],
    "+recipe.out": ["${hydra:runtime.output_dir}", "here"],
    "++scheduler.warmup_steps": ["3", "${train.steps}"],
    "cluster.partition": ["007", "a,b"],
    "cluster.setup": ["'echo ${HOME}'", "ls"],
    "hydra.verbose": ["true", "false"],
}


@st.composite
def sweeps(draw):
    keys = draw(st.lists(st.sampled_from(sorted(VALUES)), min_size=1, max_size=4, unique=True))
    job = st.tuples(*(st.sampled_from([f"{key}={v}" for v in VALUES[key]]) for key in keys))
    return draw(st.lists(job, min_size=3, max_size=3))


def outcome(compose, job, number):
    try:
        return resolve(compose(list(job)), Path(f"/sweep/{number}"))
    except Refusal as error:
        return str(error)


@settings(max_examples=15)
@given(sweeps())
def test_each_job_is_what_hydra_composes(jobs):
    variants = SweepComposer(composer())
    for number, job in enumerate(jobs):
        assert outcome(variants.compose, job, number) == outcome(composer().compose, job, number)


def test_hydra_composes_once_for_each_choice_of_options(monkeypatch):
    composed, compose = [], composer().compose
    monkeypatch.setattr(composer(), "compose", lambda job: composed.append(job) or compose(job))
    variants = SweepComposer(composer())
    for seed in range(3):
        for precision in ("16", "bf16"):
            config = variants.compose([f"precision={precision}", f"seed={seed}"])
            assert (config.seed, config.hydra.runtime.choices.precision) == (seed, precision)
    assert len(composed) == 2
