"""The order of events that a search's real jobs reach only by chance."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from launcher.commands.search_driver import SearchDriver
from launcher.records.plan import Resumed
from launcher.records.record import Record
from tests.support.ranks import plan_for


@pytest.mark.parametrize("has_trained", [False, True])
def test_only_a_refusal_of_a_resumes_overrides_ends_the_search(tmp_path, has_trained):
    overrides = ["train.batch_size=3"]
    plan = plan_for("recipe=line", folder=tmp_path / "0")
    plan = replace(plan, overrides=overrides, resumed=Resumed("stopped", 0, overrides=overrides))
    plan.run.create(Record(**{"overrides" if has_trained else "pending_overrides": overrides}))
    trials = Mock(seeds=1, unfinished=[0], are_all_proposed=False, sweeper=Mock(n_jobs=2))
    driver = SearchDriver(trials, tmp_path, Mock(runs_here=True), Mock(), plan)
    driver._on_probation = [plan]

    plan.fail(refused=True)
    if not has_trained:  # a slot may come free before the refusal is reported
        assert not driver._wants_trial(planned=0)
    with patch("launcher.commands.search_driver.job_number", return_value=0):
        driver.ended(plan, plan.run.load())
    assert driver._wants_trial(planned=0) == has_trained
    assert has_trained or "a trial has refused train.batch_size=3" in str(driver._error)
