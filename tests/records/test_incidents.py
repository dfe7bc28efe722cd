"""The rules by which a run's incidents end it, or mark a node as bad."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.records.incidents import fruitless, has_returned, is_on_bad_node


def incident(step, saved=0, kind="killed", node="a", action="restart", minute=0):
    return {
        "step": step,
        "saved_step": saved,
        "lost_steps": step - 1 - saved,
        "during": "training",
        "kind": kind,
        "node": node,
        "rank": 0,
        "action": action,
        "time": f"2026-01-01T{minute // 60:02d}:{minute % 60:02d}:00+00:00",
    }


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_restarts_count_only_since_the_furthest_step(steps):
    since_record = len(steps) - 1 - steps.index(max(steps))
    assert fruitless([incident(step) for step in steps], "restart") == since_record


def test_a_new_checkpoint_is_progress_and_a_resume_starts_afresh():
    assert fruitless([incident(9), incident(4), incident(5, saved=3)], "restart") == 0
    assert fruitless([incident(9), incident(4, action="end"), incident(3)], "restart") == 0
    assert fruitless([incident(9, action="requeue"), incident(4), incident(3)], "requeue") == 1


def test_a_fault_has_returned_only_at_a_step_that_the_run_has_not_passed():
    assert has_returned([incident(5), incident(3), incident(5, saved=4)])
    assert not has_returned([incident(5), incident(7), incident(5)])
    assert not has_returned([incident(5, kind="hang"), incident(5)])
    assert not has_returned([incident(5, kind="node"), incident(5, kind="node")])
    assert not has_returned([incident(5, action="end"), incident(5)])


def test_a_node_is_bad_when_it_has_had_all_recent_faults():
    assert is_on_bad_node([incident(1), incident(2), incident(3)])
    assert is_on_bad_node([incident(1, kind="device"), incident(2, kind="device")])
    assert not is_on_bad_node([incident(1), incident(2)])
    assert not is_on_bad_node([incident(1), incident(2, node="b"), incident(3)])
    assert not is_on_bad_node([incident(1), incident(2, minute=61), incident(3, minute=62)])
