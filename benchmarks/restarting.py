"""What a killed rank costs, and from that, what a month on many GPUs would."""

import math
import os
import random
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from uuid import uuid4

from benchmarks.bench import Bench, Command, Process, interleave, python
from benchmarks.figures import Ratio, show
from launcher.reports.table import as_text
from launcher.training.checkpointing.interval import interim_seconds

_KILL_SECONDS = 60.0
_MONTH, _GPUS = 30 * 86400.0, 1024
_FAULTS_PER_GPU_SECOND = 419 / (54 * 86400 * 16384)  # Llama 3's unplanned interruptions


class _Traced:
    """A run of two ranks, of which the second writes down its time, step and process at each."""

    def __init__(self, bench: Bench, command: Command) -> None:
        self._trace = bench.folder / uuid4().hex
        self._trace.touch()
        self._process: Process = bench.start(command, BENCH_TRACE=str(self._trace))

    def last(self, wanted: Callable[[float, int, int], bool] = lambda *_: True) -> list[float]:
        """Wait until its latest entry is as `wanted`."""
        while True:
            if lines := self._trace.read_text().splitlines():
                moment, step, pid = map(float, lines[-1].split())
                if wanted(moment, int(step), int(pid)):
                    return [moment, step, pid]
            if self._process.has_ended():
                self._process.finish(expected=-1)
            time.sleep(0.01)

    def kill_rank(self) -> tuple[float, int]:
        pid = int(self.last()[2])
        os.kill(pid, signal.SIGKILL)
        return time.time(), pid

    def close(self, status: int) -> None:
        self._process.stop()
        self._process.finish(status)


def _ours(bench: Bench, *overrides: str) -> Command:
    recipe = ("recipe=gpt", "recipe._target_=benchmarks.workloads.TracedGPT")
    return bench.launcher(*recipe, "hardware.devices=2", "train.steps=1000000", *overrides)


def restart(bench: Bench) -> None:
    def seconds_to_next_step(command: Callable[[], Command], status: int) -> float:
        run = _Traced(bench, command())
        run.last(lambda _, step, __: step > 20)
        killed_at, killed = run.kill_rank()
        first = run.last(lambda _, __, pid: pid != killed)[1]
        finished_at = run.last(lambda _, step, __: step > first)[0]
        run.close(status)
        return finished_at - killed_at

    def by_hand() -> Command:
        torchrun = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
        script = ("-m", "benchmarks.resuming", bench.hardware, str(Path(bench.folder, uuid4().hex)))
        return python("torch.distributed.run", *torchrun, "--max-restarts=3", *script)

    if bench.has_two_devices():
        contenders = {
            "launcher": partial(seconds_to_next_step, partial(_ours, bench), 75),
            "torchrun": partial(seconds_to_next_step, by_hand, 1),
        }
        seconds = interleave(bench.rounds, contenders)
        show(
            "From a killed rank to the next step",
            "s",
            seconds,
            [Ratio("launcher", "torchrun", 0.5)],
        )


def kills(bench: Bench) -> None:
    """The first fault under fsdp costs most, since a calm run saves rarely. It is counted too."""

    def steps_per_second(strategy: str, minutes: int, has_kills: bool) -> float:
        run = _Traced(bench, _ours(bench, f"strategy={strategy}"))
        began, first, _ = run.last(lambda _, step, __: step > 5)
        for minute in range(minutes):
            time.sleep(max(0.0, began + (minute + 0.5) * _KILL_SECONDS - time.time()))
            if has_kills:
                run.kill_rank()
        ended, last, _ = run.last(lambda moment, *_: moment > began + minutes * _KILL_SECONDS)
        run.close(75)
        return (last - first) / (ended - began)

    for strategy, least in (("ddp", 0.95), ("fsdp", 0.8)) if bench.has_two_devices() else ():
        rates = {
            "kills": [steps_per_second(strategy, bench.rounds, has_kills=True)],
            "calm": [steps_per_second(strategy, 1, has_kills=False)],
        }
        title = f"Kept steps under {strategy}, with a kill every minute"
        show(title, "steps/s", rates, [Ratio("kills", "calm", least=least)])


def useful_share(
    save: float, restart: float, survivors_save: bool, fixed: float | None, seed: int
) -> float:
    """The share of a month in kept steps, with faults at random and these costs in seconds.

    Saves come every `fixed` seconds, or as the launcher's own rule says.
    """
    draw, now, useful, faults = random.Random(seed), 0.0, 0.0, 0
    while now < _MONTH:
        fault_at = min(_MONTH, now + draw.expovariate(_GPUS * _FAULTS_PER_GPU_SECOND))
        while now + (work := fixed or min(1800, interim_seconds(save, now, faults))) < fault_at:
            now, useful = now + work + save, useful + work
        if survivors_save or fault_at == _MONTH:
            useful += max(0.0, fault_at - now)
        else:
            faults += 1
        now = fault_at + restart
    return useful / _MONTH


def month(bench: Bench) -> None:
    """The costs are those of docs/benchmarks.md, and then far higher ones, as of a real cluster."""
    save, start, hang = 3.3, 0.6, 60.0
    cases = {
        "measured, ddp": (save, hang + save + start, True, None),
        "measured, sharded": (save, hang + start, False, None),
        "a save of 10 s, a restart of 10 min, sharded": (10, 600, False, None),
        "the same, saving each half hour, resumed by hand after 4 h": (10, 4 * 3600, False, 1800),
    }
    rows = [
        {"costs": name, "useful": math.fsum(useful_share(*case, n) for n in range(200)) / 200}
        for name, case in cases.items()
    ]
    print(f"\nSimulated: a month on {_GPUS} GPUs\n{as_text(rows)}")
