"""A simulated GPU's peak under each engine: ours, that of the engine by hand, and `estimate`'s.

The simulator counts bytes exactly, so one round is enough.
"""

import json
import re
import shutil
from dataclasses import replace

from benchmarks.bench import Bench, Command, python
from benchmarks.figures import Ratio, show
from launcher.records.folder import RunFolder

_STEPS = 3  # ZeRO-3 prefetches from its second step on
# Our overrides for each engine, and the arguments that choose it by hand.
_ENGINES = {
    "ddp": ("strategy=ddp", ""),
    "fsdp": ("strategy=fsdp", "fsdp"),
    **{
        f"{name} stage {stage}": (
            f"strategy={name} strategy.stage={stage}",
            f"{name} --stage={stage}",
        )
        for name, stages in (("deepspeed", (1, 2, 3)), ("colossalai", (1, 2)))
        for stage in stages
    },
    "gemini": ("strategy=colossalai_gemini", "gemini"),
}


def simulated_peaks(bench: Bench) -> None:
    if bench.hardware != "cpu":
        print("\nThe benchmark of simulated GPUs is left out: it needs a CPU build of torch.")
        return
    bench = replace(bench, hardware="cuda")
    for ranks in (4, 8):
        peaks, ratios = {}, []
        for name, (overrides, by_hand) in _ENGINES.items():
            settings = ["recipe=narrow", "precision=bf16", f"hardware.devices={ranks}"]
            command = bench.launcher(*settings, *overrides.split(), f"train.steps={_STEPS}")
            peaks[name] = _ours(bench, command)
            peaks[f"{name}, estimated"] = _estimated(bench, command)
            ratios.append(Ratio(f"{name}, estimated", name, 1.1, least=0.9))
            if by_hand:
                peaks[f"{name} by hand"] = _by_hand(bench, ranks, *by_hand.split())
                ratios.append(Ratio(name, f"{name} by hand", 1.05))
        peaks["gemini in place"] = _by_hand(bench, ranks, "geminiinplace")
        ratios.append(Ratio("gemini", "gemini in place", 1.05))
        title = f"Peak of a simulated GPU, 14 M parameters in bf16 on {ranks} ranks"
        show(title, "MB", {name: [peak] for name, peak in peaks.items()}, ratios)


def _simulated(command: Command) -> Command:
    return python("tests.simcuda", *command)


def _ours(bench: Bench, command: Command) -> float:
    run = RunFolder(bench.folder / "run")
    bench.run(_simulated([*command, f"hydra.run.dir={run.path}"]))
    peak = run.read()["peak_memory"]
    shutil.rmtree(run.path)
    return float(peak)


def _estimated(bench: Bench, command: Command) -> float:
    arguments = command[len(python("launcher")) :]
    output = bench.run(python("launcher", "estimate", "--json", *arguments)).output
    return float(json.loads(output.splitlines()[-1])["peak_memory"])


def _by_hand(bench: Bench, ranks: int, engine: str, *options: str) -> float:
    command = bench.by_hand(engine, "narrow", _STEPS, "--bf16", *options, ranks=ranks)
    output = bench.run(_simulated(command)).output
    return max(map(float, re.findall(r"peak GPU bytes: (\d+)", output)))
