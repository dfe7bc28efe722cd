"""Which of a log's stacks is shown, whatever the rank was doing when it was asked for one."""

import pytest

from launcher.clusters.postmortem import stacks

WORK = ("launcher/worker/main.py", "work")
BACKWARD = [("torch/_tensor.py", "backward"), ("launcher/worker/session.py", "fit")]


def dump(*frames):
    lines = "".join(f'  File "{file}", line 1 in {name}\n' for file, name in frames)
    return f"Thread 0x7f (most recent call first):\n{lines}\n"


def traceback(*frames):
    lines = "".join(
        f'  File "{file}", line 1, in {name}\n    code\n' for file, name in frames[::-1]
    )
    return f"Traceback (most recent call last):\n{lines}RuntimeError: Connection closed by peer\n"


def innermost(log):
    return stacks({0: log}).splitlines()[1].split()[-1]


@pytest.mark.parametrize(
    "later",
    [
        [("launcher/training/checkpointing/emergency.py", "save_with_peers"), WORK],
        [("launcher/distributed/rendezvous.py", "process_group"), WORK],
        [("launcher/base/streams.py", "write"), WORK],
        [("launcher/worker/main.py", "leave")],
    ],
)
def test_failed_rank_shows_the_stack_of_its_error_and_not_of_its_teardown(later):
    assert innermost(traceback(*BACKWARD) + dump(*later)) == "backward"
    assert innermost(dump(*later) + traceback(*BACKWARD)) == "backward"


def test_waiting_rank_shows_its_main_thread_and_not_a_handled_error():
    survived = traceback(("mine.py", "loss"))
    assert innermost(survived + dump(*BACKWARD) + dump(("threading.py", "wait"))) == "backward"
