"""Let live training processes take turns, a block of steps each, and time the blocks.

The stopwatch is called by the recipe's loss, so every contender is timed at the same place in
its own real loop, with its data loading and logging included.
"""

import os
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from benchmarks.bench import Bench, Command, Usage, interleave

_ADDRESS, _BLOCK = "STOPWATCH_ADDRESS", "STOPWATCH_BLOCK"
_SECONDS = struct.Struct("d")
_WARM_UP_BLOCKS = 2


class Stopwatch:
    """The training process's side. Outside a timed benchmark it does nothing."""

    def __init__(self, synchronise: Callable[[], None]) -> None:
        self._synchronise = synchronise
        self._block = int(os.environ.get(_BLOCK, 0))
        self._steps = -1
        self._began = time.perf_counter()
        self._socket: socket.socket | None = None

    def tick(self) -> None:
        self._steps += 1
        if not (self._block and self._steps) or self._steps % self._block:
            return
        self._synchronise()
        seconds = time.perf_counter() - self._began
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(os.environ[_ADDRESS])
        self._socket.sendall(_SECONDS.pack(seconds / self._block))
        if not self._socket.recv(1):
            self._block = 0
        self._began = time.perf_counter()


class _Contender:
    """A started command, whose ranks have run one block and now wait for their turn."""

    def __init__(self, bench: Bench, command: Command, block: int, ranks: int) -> None:
        address = bench.folder / "stopwatch"
        address.unlink(missing_ok=True)
        with socket.create_server(str(address), family=socket.AF_UNIX) as server:
            self.process = bench.start(command, **{_ADDRESS: str(address), _BLOCK: str(block)})
            self._sockets = [self._accept(server) for _ in range(ranks)]
        self._read()

    def _accept(self, server: socket.socket) -> socket.socket:
        while not select.select([server], [], [], 0.5)[0]:
            if self.process.has_ended():
                raise RuntimeError(f"it ended before its first block:\n{self.process.finish()}")
        return server.accept()[0]

    def _read(self) -> float:
        messages = [each.recv(_SECONDS.size) for each in self._sockets]
        if not all(messages):
            raise RuntimeError(f"it ended during a block:\n{self.finish().output}")
        return float(max(_SECONDS.unpack(message)[0] for message in messages))

    def take_turn(self) -> float:
        for each in self._sockets:
            with suppress(BrokenPipeError):  # `_read` reports it, with the process's output
                each.sendall(b".")
        return self._read()

    def finish(self) -> Usage:
        self._release()
        return self.process.finish()

    def discard(self) -> None:
        self._release()
        self.process.discard()

    def _release(self) -> None:
        for each in self._sockets:
            each.close()


def patient_launcher(bench: Bench, *overrides: str) -> Command:
    """A run that does not take the wait for its turn for a hang. Its steps do the same work."""
    return bench.launcher(*overrides, "train.timeout=null")


def time_steps(
    bench: Bench,
    commands: Callable[[int], Mapping[str, Command]],
    *,
    block: int,
    turns: int,
    ranks: int = 1,
) -> dict[str, list[float]]:
    """Seconds a step in each turn. `commands` is given the number of steps to run for."""
    with ExitStack() as stack:
        contenders = {}
        for name, command in commands(block * (_WARM_UP_BLOCKS + turns) + 1).items():
            contender = contenders[name] = _Contender(bench, command, block, ranks)
            stack.callback(contender.discard)
            for _ in range(_WARM_UP_BLOCKS - 1):
                contender.take_turn()
        seconds = interleave(turns, {name: c.take_turn for name, c in contenders.items()})
        for contender in contenders.values():
            contender.finish()
    return seconds


def until_first_step(bench: Bench, command: Command) -> Usage:
    """The time from the command to the end of its first step, and the whole run's memory."""
    contender = _Contender(bench, command, block=1, ranks=1)
    seconds = time.perf_counter() - contender.process.began
    return contender.finish()._replace(seconds=seconds)
