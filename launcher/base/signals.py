"""Handle the signals that ask a run to save a checkpoint and stop."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
DUMP_STACK = signal.SIGUSR1

_PR_SET_PDEATHSIG = 1


def install_handlers(at_once: Callable[[], None] = lambda: None) -> list[int]:
    """Install handlers that append stop signals to the returned list, and call `at_once`."""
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
def handling(at_once: Callable[[], None]) -> Iterator[list[int]]:
    """Like `install_handlers`, but restores the previous handlers when the block ends."""
    before = {number: signal.getsignal(number) for number in STOP}
    try:
        yield install_handlers(at_once)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def blocked() -> Iterator[None]:
    """Block stop signals. A process started meanwhile defers them until `install_handlers`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """On Linux, have the kernel send this process a signal when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
