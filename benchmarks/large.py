"""What large runs need: saves that cost no time, split blocks, and estimates."""

import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.bench import ROOT, Bench, Command, interleave, python
from benchmarks.figures import Ratio, show
from benchmarks.steps import gpt_block
from benchmarks.turns import patient_launcher, time_steps
from launcher.records.folder import RunFolder

SAVE_EVERY = 16
_FIRST_TIMED = 3  # the step that the first turn takes


def pause(bench: Bench) -> None:
    """Time a save's pause. Contenders do not take turns, which background saves would overlap."""
    saving = ("recipe=large", f"checkpoint.every={SAVE_EVERY}", "checkpoint.keep=1")
    contenders = {
        "background": lambda steps: bench.launcher(*saving, f"train.steps={steps}"),
        "waiting": lambda steps: bench.launcher(
            *saving, f"train.steps={steps}", "checkpoint.background=false"
        ),
        "async_save": lambda steps: python("benchmarks.async_save", str(steps), bench.hardware),
    }
    seconds: dict[str, list[float]] = {}
    for name, command in contenders.items():
        turns = SAVE_EVERY * (bench.rounds + 1)
        times = time_steps(bench, _alone(command), block=1, turns=turns)["alone"]
        step = statistics.median(times)
        first, *later = (time - step for time in times[SAVE_EVERY - _FIRST_TIMED :: SAVE_EVERY])
        seconds |= {name: later, f"{name}, first save": [first] * len(later)}
        seconds.setdefault("a step", [step] * len(later))
    ratios = [Ratio("background", "a step", 2), Ratio("background", "async_save", 1)]
    ratios += [Ratio("background, first save", "a step"), Ratio("waiting", "a step")]
    show("The loop's pause for a save, 101 M parameters", "ms", seconds, ratios)


def _alone(command: Callable[[int], Command]) -> Callable[[int], dict[str, Command]]:
    return lambda steps: {"alone": command(steps)}


def two_ranks(bench: Bench) -> None:
    def commands(steps: int) -> dict[str, Command]:
        ours = partial(patient_launcher, bench, "hardware.devices=2", f"train.steps={steps}")
        split = ("strategy=fsdp", "strategy.tensor_parallel=2")
        return {
            "no buffers": ours("recipe=gpt"),
            "48 MB of buffers": ours("recipe=masked"),
            "tensor parallel": ours("recipe=gpt", *split),
            "by hand": bench.by_hand("tensorparallel", "gpt", steps),
        }

    if bench.has_two_devices():
        turns = 10 * bench.rounds
        seconds = time_steps(bench, commands, block=gpt_block(bench), turns=turns, ranks=2)
        ratios = [
            Ratio("48 MB of buffers", "no buffers", 1.1),
            Ratio("tensor parallel", "by hand", 1.05),
        ]
        show("Step, small GPT on 2 ranks", "ms", seconds, ratios)


def estimates(bench: Bench) -> None:
    def estimate(*overrides: str) -> Command:
        conf = ("--config-dir", str(ROOT / "benchmarks" / "conf"))
        return python("launcher", "estimate", "--json", *conf, *overrides)

    def estimated(*overrides: str) -> float:
        output = bench.run(estimate(f"hardware={bench.hardware}", *overrides)).output
        return float(json.loads(output.splitlines()[-1])["peak_memory"])

    def real(*overrides: str) -> float:
        run = RunFolder(Path(tempfile.mkdtemp(dir=bench.folder)))
        bench.run(bench.launcher(*overrides, "train.steps=4", f"hydra.run.dir={run.path}"))
        peak = run.read()["peak_memory"]
        shutil.rmtree(run.path)
        return float(peak)

    ranks = f"hardware.devices={2 if bench.has_two_devices() else 1}"
    cases = [(r, s) for r in ("deep", "large") for s in ("ddp", "fsdp")]
    contenders = {
        f"{recipe}, {strategy}{suffix}": partial(
            way, f"recipe={recipe}", f"strategy={strategy}", ranks
        )
        for recipe, strategy in cases
        for suffix, way in (("", real), (", estimated", estimated))
    }
    ratios = [Ratio(f"{r}, {s}, estimated", f"{r}, {s}", 1.1, least=0.9) for r, s in cases]
    show("A rank's peak memory", "MB", interleave(1, contenders), ratios)

    cluster = ("hardware=cuda", "hardware.nodes=8", "hardware.devices=8")
    usage = bench.run(estimate("recipe=llama_7b", "strategy=fsdp", "precision=bf16", *cluster))
    title = "Estimating a 7 B Llama on 64 ranks"
    show(title, "s", {"estimate": [usage.seconds], "limit": [60]}, [Ratio("estimate", "limit", 1)])
    memory = {"estimate": [float(usage.peak_memory)], "limit": [1e9]}
    show(title, "MB", memory, [Ratio("estimate", "limit", 1)])


def many_ranks(bench: Bench) -> None:
    def simulate(ranks: int) -> dict[str, float]:
        output = bench.run(python("benchmarks.simulation", str(ranks))).output
        return dict(json.loads(output.splitlines()[-1]))

    found = interleave(bench.rounds, {f"{n} ranks": partial(simulate, n) for n in (8, 1024)})
    for figure in found["8 ranks"][0]:
        samples = {name: [each[figure] for each in rounds] for name, rounds in found.items()}
        ratio = Ratio("1024 ranks", "8 ranks", 1.5 if "step" in figure else None)
        show(f"Simulated: {figure}", "MB" if figure == "manifest" else "ms", samples, [ratio])
