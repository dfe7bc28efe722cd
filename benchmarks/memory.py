"""A rank's peak memory, over a run that trains and saves and one that loads, trains and saves."""

import re
import shutil
from functools import partial

from benchmarks.bench import Bench, interleave, python
from benchmarks.figures import Ratio, show
from benchmarks.steps import ENGINES
from launcher.records.folder import RunFolder

_STEPS = 2  # the second is the first with the optimizer's state in memory
_SHARDING_WEIGHTS = {
    "deepspeed stage 3": ("strategy=deepspeed", "strategy.stage=3"),
    "colossalai_gemini": ("strategy=colossalai_gemini", "precision=bf16"),
}


def engines(bench: Bench) -> None:
    if not bench.has_two_devices():
        return
    contenders = {}
    for engine in ENGINES:
        contenders[engine] = partial(_ours, bench, f"strategy={engine}")
        contenders[f"{engine} by hand"] = partial(_by_hand, bench, engine)
    for name, overrides in _SHARDING_WEIGHTS.items():
        contenders[name] = partial(_ours, bench, *overrides)
    ratios = [
        *(Ratio(engine, f"{engine} by hand", 1.1) for engine in ENGINES),
        *(Ratio(engine, "ddp", 0.9) for engine in (*ENGINES[1:], *_SHARDING_WEIGHTS)),
    ]
    peaks = interleave(bench.rounds, contenders)
    show("Peak memory of a rank, 101 M parameters on 2 ranks", "MB", peaks, ratios)


def _ours(bench: Bench, *overrides: str) -> float:
    run = RunFolder(bench.folder / "run")
    settings = ("recipe=large", "hardware.devices=2", f"hydra.run.dir={run.path}", *overrides)
    first = bench.launcher(*settings, f"train.steps={_STEPS}")
    second = python("launcher", "resume", str(run.path), f"train.steps={2 * _STEPS}")
    peaks = []
    for command in (first, second):
        resident = bench.run(command).peak_memory
        peaks.append(resident if bench.hardware == "cpu" else run.read()["peak_memory"])
    shutil.rmtree(run.path)
    return float(max(peaks))


def _by_hand(bench: Bench, engine: str) -> float:
    folder = bench.folder / "checkpoint"
    peaks: list[int] = []
    for _ in ("save", "load"):
        usage = bench.run(bench.by_hand(engine, "large", _STEPS, f"--checkpoint={folder}"))
        on_gpus = re.findall(r"peak GPU bytes: (\d+)", usage.output)
        peaks += map(int, on_gpus or [usage.peak_memory])
    shutil.rmtree(folder)
    return max(peaks)
