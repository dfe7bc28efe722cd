import json
import shutil
from dataclasses import replace

import pytest

from launcher import Refusal
from launcher.records import settings
from launcher.records.record import Record
from launcher.records.stored import load_config, load_plan, save_config, save_plan
from launcher.strategies.assembly import assemble
from tests.support.ranks import plan_for
from tests.support.server import RELEASED


@pytest.fixture
def plan(tmp_path):
    plan = plan_for("strategy=deepspeed", folder=tmp_path)
    plan.run.create(Record())
    save_plan(plan)
    save_config(plan)
    return plan


def test_plan_survives_saving_and_loading(plan):
    assert load_plan(plan.run.path) == plan


def test_assembling_does_not_mutate_the_plan(plan):
    draft = replace(plan.with_values({"strategy.config": None}), files={})
    before = json.dumps(draft.config)
    assert assemble(draft)[0].files == plan.files != draft.files
    assert json.dumps(draft.config) == before


def test_keys_and_sections_that_a_later_release_adds_get_their_defaults(monkeypatch, tmp_path):
    monkeypatch.setitem(settings.SECTIONS, "later", settings.CheckpointSettings)
    monkeypatch.setitem(settings._DEFAULTS, "later", {"keep": 2})
    monkeypatch.setitem(settings._DEFAULTS["train"], "newer", True)
    old = load_plan(shutil.copytree(RELEASED / "queued", tmp_path / "run"))
    for config in (old.config, old.asked, load_config(old.run).config):
        assert (config["later"], config["train"]["newer"]) == ({"keep": 2}, True)
        assert (config["train"]["steps"], config["hardware"]["fast_kernels"]) == (9, None)


def test_newer_plan_format_asks_for_an_upgrade(plan):
    (plan.run.private / "plan.json").write_text('{"format": 99}')
    (plan.run.path / ".hydra" / "format.yaml").write_text("format: 99")
    for load in (lambda: load_plan(plan.run.path), lambda: load_config(plan.run)):
        with pytest.raises(Refusal, match=r"format 99.*\nUpgrade"):
            load()


def test_record_update_preserves_unknown_keys(plan):
    plan.run.record.write_text(json.dumps({**plan.run.read(), "theirs": 1}))
    plan.run.update(step=3)
    assert (plan.run.read()["theirs"], plan.run.load().step) == (1, 3)
