"""How long a person waits before anything is trained."""

import sys

from benchmarks.bench import Bench, interleave, python
from benchmarks.figures import Ratio, show
from benchmarks.turns import until_first_step

_JOBS, _STEPS = 12, 5


def sweep(bench: Bench) -> None:
    if not bench.has_two_devices():
        return
    job = ("recipe=mlp", f"train.steps={_STEPS}", "hardware.devices=2")
    ours = bench.launcher("-m", *job, f"seed=range({_JOBS})")
    theirs = bench.by_hand("ddp", "mlp", _STEPS)
    contenders = {
        "launcher": lambda: bench.run(ours).seconds,
        "torchrun": lambda: _JOBS * bench.run(theirs).seconds,  # its starts share nothing
    }
    seconds = interleave(bench.rounds, contenders)
    show(f"{_JOBS} short jobs of 2 ranks", "s", seconds, [Ratio("launcher", "torchrun", 0.2)])


def questions(bench: Bench) -> None:
    bench.run(bench.launcher("recipe=mlp", "train.steps=1"))
    contenders = {
        "--help": lambda: bench.run(python("launcher", "--help")).seconds,
        "status": lambda: bench.run(python("launcher", "status")).seconds,
        "a mistyped option": lambda: bench.run(python("launcher", "precision=8"), 2).seconds,
        "import torch": lambda: bench.run([sys.executable, "-c", "import torch"]).seconds,
    }
    ratios = [Ratio(name, "import torch", 1) for name in contenders if name != "import torch"]
    show("Commands that need no torch", "s", interleave(2 * bench.rounds, contenders), ratios)


def first_step(bench: Bench) -> None:
    ours, theirs = bench.launcher("recipe=mlp", "train.steps=2"), bench.peer("plain", "mlp", 2)
    contenders = {
        "launcher": lambda: until_first_step(bench, ours).seconds,
        "plain": lambda: until_first_step(bench, theirs).seconds,
    }
    seconds = interleave(3 * bench.rounds, contenders)
    show("Command to first step", "s", seconds, [Ratio("launcher", "plain", 1.15)])
