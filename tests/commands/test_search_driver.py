"""The order of events that a search's real jobs reach only by chance."""

from dataclasses import replace
from unittest.mock import Mock, patch

from launcher.commands.search_driver import SearchDriver
from launcher.records.plan import Resumed
from launcher.records.record import Record
from tests.support.ranks import plan_for


def test_no_trial_is_proposed_between_a_refusal_and_the_report_of_it(tmp_path):
    overrides = ["train.batch_size=3"]
    plan = plan_for("recipe=line", folder=tmp_path / "0")
    plan = replace(plan, resumed=Resumed("stopped", 0, overrides=overrides))
    plan.run.create(Record(pending_overrides=overrides))
    trials = Mock(seeds=1, unfinished=[0], are_all_proposed=False, sweeper=Mock(n_jobs=2))
    trials.propose.return_value = [plan]
    driver = SearchDriver(trials, tmp_path, Mock(runs_here=True), Mock(), plan)
    driver._on_probation = [plan]

    plan.fail(refused=True)
    driver.more_jobs()
    trials.propose.assert_not_called()
    with patch("launcher.commands.search_driver.job_number", return_value=0):
        driver.ended(plan, plan.run.load())
    assert trials.record.later is driver.later_before
    assert "a trial has refused train.batch_size=3" in str(driver._error)
