"""The launcher's rules end the same trials, at the same evaluations, as Optuna's pruners."""

import math

import optuna
from hypothesis import given
from hypothesis import strategies as st

from launcher.records.plan import Pruning
from launcher.records.pruning import FEWEST_FOR_MEDIAN, first_verdict, why_pruned

CURVES = st.lists(st.lists(st.integers(0, 20).map(float), min_size=9, max_size=9), max_size=12)


def follow(curve, should_prune):
    """The part of a curve that a trial gets to."""
    end = next((n for n in range(1, len(curve) + 1) if should_prune(curve[:n])), len(curve))
    return curve[:end]


def by_optuna(study, curve):
    trial = study.ask()

    def should_prune(costs):
        trial.report(costs[-1], len(costs))
        return trial.should_prune()

    reached = follow(curve, should_prune)
    study.tell(trial, reached[-1])  # Optuna's median counts only the trials that it has as complete
    return reached


def assert_same_as(pruner, pruning, curves):
    study, earlier = optuna.create_study(pruner=pruner), []
    for curve in curves:
        earlier.append(
            follow(
                curve, lambda costs: why_pruned(pruning, pruning.min_evaluations, costs, earlier)
            )
        )
        assert earlier[-1] == by_optuna(study, curve)


@given(CURVES, st.integers(2, 4), st.integers(1, 3))
def test_asha_matches_optunas_successive_halving(curves, factor, first):
    pruner = optuna.pruners.SuccessiveHalvingPruner(first, factor)
    assert_same_as(pruner, Pruning("asha", factor, first, ".."), curves)


@given(CURVES, st.integers(1, 3))
def test_median_matches_optunas(curves, first):
    pruner = optuna.pruners.MedianPruner(0, first, n_min_trials=FEWEST_FOR_MEDIAN)
    assert_same_as(pruner, Pruning("median", 3, first, ".."), curves)


def test_diverged_trial_is_pruned_and_is_no_rival():
    asha = Pruning("asha", 2, 1, "..")
    assert why_pruned(asha, 1, [math.inf], []) == "is not finite"
    assert why_pruned(asha, 1, [2.0], [[1.0], [math.inf], [math.inf]]) == "is in place 2 of 2"


def test_first_verdict_comes_at_a_ninth_of_the_run_unless_it_is_set():
    default, chosen = Pruning("asha", 3, None, ".."), Pruning("asha", 3, 2, "..")
    assert [first_verdict(default, every, 900) for every in (1, 10, 500)] == [100, 10, 1]
    assert first_verdict(chosen, 10, 900) == 2
