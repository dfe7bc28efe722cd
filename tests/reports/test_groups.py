"""Means over seeds, and when a winner is named."""

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import Refusal
from launcher.records.record import Record
from launcher.reports.curves import charts_of
from launcher.reports.groups import csv_rows, grouped, ungrouped
from launcher.reports.ranking import rank


def record(loss, state="completed", **fields):
    return Record(state=state, started="now", metrics={"loss": 1.0, "eval_loss": loss}, **fields)


def study(key="optimizer.lr", **losses):
    settings = [{key: name, "seed": str(n)} for name in losses for n in range(len(losses[name]))]
    return settings, [record(loss) for each in losses.values() for loss in each]


def shape(groups):
    return [(group.settings, len(group.completed)) for group in groups]


@given(st.dictionaries(st.sampled_from("abc"), st.lists(st.floats(-9, 9), min_size=1), min_size=1))
def test_means_and_spreads_are_those_of_pandas(losses):
    settings, records = study(**losses)
    frame = pandas.DataFrame([s | r.metrics for s, r in zip(settings, records, strict=True)])
    expected = frame.groupby("optimizer.lr", sort=False)["eval_loss"].agg(["size", "mean", "std"])
    rows = pandas.DataFrame(csv_rows(grouped(settings, records, ["seed"])))
    found = rows[["n", "eval_loss_mean", "eval_loss_std"]].to_numpy(float)
    assert found == pytest.approx(expected.to_numpy(float), nan_ok=True, abs=1e-9)


def test_diverged_seed_leaves_no_mean_and_a_failed_one_no_winner():
    settings, records = study(a=[1.0, 1.0, None], b=[2.0, 2.1, 2.2], c=[0.1, 0.1, 0.1])
    records[-1].state = "failed"
    a, _, c = rows = csv_rows(groups := grouped(settings, records, ["seed"]))
    assert (a["n"], a["eval_loss_mean"], c["n"], c["note"]) == (3, None, 2, "1 failed"), rows
    assert rank(groups).order == [1, 2, 0] and rank(groups).winner is None


def test_execution_divides_a_group_only_where_a_seed_would_count_twice():
    moved = [{"seed": "0", "hardware.devices": "1"}, {"seed": "1", "hardware.devices": "2"}]
    assert shape(grouped(moved, [record(1.0)] * 2, ["seed"])) == [({}, 2)]
    swept = grouped(*study("strategy", ddp=[1.0, 2.0], fsdp=[1.0, 2.0]), ["seed"])
    assert shape(swept) == [({"strategy": "ddp"}, 2), ({"strategy": "fsdp"}, 2)]


def test_repeated_seed_counts_once_by_its_latest_completed_run():
    records = [
        record(1.0, created="1"),
        record(3.0, created="2"),
        record(9.0, "failed", created="3"),
    ]
    (group,) = grouped([{"seed": s} for s in "0001"], [*records, record(5.0)], ["seed"])
    assert (group.statistic("eval_loss").mean, group.note) == (4.0, "2 repeated")


@pytest.mark.parametrize(("name", "field"), [("code", "modules"), ("data", "data_files")])
def test_runs_of_other_code_or_data_are_averaged_only_on_request(name, field):
    digests = [{"a": "1"}, {"a": "1", "b": "1"}, {"a": "2"}]
    settings, records = [{"seed": s} for s in "012"], [record(1.0, **{field: d}) for d in digests]
    assert shape(grouped(settings, records, ["seed"])) == [({name: "1"}, 2), ({name: "2"}, 1)]
    assert shape(grouped(settings, records, ["seed", name])) == [({}, 3)]


def test_mistyped_key_is_refused():
    with pytest.raises(Refusal, match="Did you mean --over seed"):
        grouped(*study(a=[1.0]), ["sead"])


@pytest.mark.parametrize(
    ("losses", "winner"),
    [
        ({"a": [2.0, 2.1, 2.2], "b": [1.0, 1.1, 1.2]}, 1),
        ({"a": [2.0, 2.1, 2.2], "b": [1.9, 2.0, 2.1]}, None),
        ({"a": [2.0, 2.0], "b": [1.0, 1.0], "noisy": [0.5, 4.5]}, None),
        ({"a": [2.0, 2.1, 2.2], "lucky": [1.95]}, None),
        ({"alone": [1.0, 2.0]}, None),
    ],
)
def test_winner_must_lead_by_more_than_the_spread(losses, winner):
    assert rank(grouped(*study(**losses), ["seed"])).winner == winner


@pytest.mark.parametrize(
    ("key", "losses", "winner"),
    [
        ("precision", [2.1235, 2.1234], None),
        ("precision", [1.0009, 1.0001], None),
        ("precision", [3.0, 2.1234], 1),
        ("optimizer.lr", [2.124, 2.123], 1),
        ("optimizer.lr", [2.0, 2.0], None),
    ],
)
def test_winner_must_lead_by_more_than_rounding(key, losses, winner):
    assert rank(ungrouped([{key: "a"}, {key: "b"}], list(map(record, losses)))).winner == winner


def test_band_is_the_spread_at_the_steps_that_all_seeds_have():
    runs = [
        [{"step": s, "loss": loss * s} for s in range(1, end)] for loss, end in ((1, 4), (3, 3))
    ]
    ((line,),) = (chart["lines"] for chart in charts_of([runs], 1))
    assert (line["x"], line["y"], line["spread"]) == ([1, 2], [2, 4], [1.414, 2.828])


@pytest.mark.parametrize(
    "other", [{"state": "running"}, {"monitor_mode": "max"}, {"monitor": "eval_f1"}]
)
def test_nobody_wins_against_a_run_that_is_going_on_or_has_another_objective(other):
    assert (
        rank(ungrouped([{"a": "1"}, {"a": "2"}], [record(1.0), record(5.0, **other)])).winner
        is None
    )
