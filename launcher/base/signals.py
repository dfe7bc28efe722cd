"""Signals that ask a run to save and stop."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
DUMP_STACK = signal.SIGUSR1

_PR_SET_PDEATHSIG = 1


def note(at_once: Callable[[], None] = lambda: None) -> list[int]:
    """From now on, collect stop signals in a list. `at_once` is called as each arrives."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        at_once()

    for number in STOP:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)
    return received


@contextmanager
def noting(at_once: Callable[[], None]) -> Iterator[list[int]]:
    before = {number: signal.getsignal(number) for number in STOP}
    try:
        yield note(at_once)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def blocked() -> Iterator[None]:
    """Hold stop signals back. A process started meanwhile holds them until it calls `note`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
