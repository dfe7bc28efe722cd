"""Whole studies: what pruning saves, how searches and packs use a cluster, and listing runs."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bench import ROOT, Bench, Command, interleave, python
from benchmarks.figures import Ratio, show

_TRIALS, _SEEDS, _CLOSE = 32, 3, 1.01
_SMALL_GPT = (
    *("recipe.layers=1", "recipe.width=32", "recipe.context=16", "recipe.eval_characters=2048"),
    *("recipe.sample_characters=1", "train.steps=270", "train.eval_every=10"),
)
_RATES = (
    "optimizer.lr=tag(log,interval(1e-4,1e-1))",
    "optimizer.weight_decay=tag(log,interval(1e-3,1))",
)
_WARM_UPS = {"a fixed warm-up": "27", "a searched warm-up": "int(interval(0,50))"}
_AT_ONCE, _JOBS, _PACK, _RUNS = 8, 24, 12, 10_000
# They need an Optuna that the launcher cannot use, so `make bench` installs them apart.
_HYDRA_PLUGINS = Path(sys.prefix, "hydra-plugins")


def pruning(bench: Bench) -> None:
    for name, steps in _WARM_UPS.items():
        _prune(bench, name, [*_RATES, f"scheduler.warmup_steps={steps}"])
        shutil.rmtree(bench.folder / "searches")


def _prune(bench: Bench, title: str, space: Command) -> None:
    """Steps are counted and not timed, so the two searches of a seed run side by side."""
    steps: dict[str, list[float]] = {"ASHA, until close": [], "unpruned, until close": []}
    steps |= {"ASHA, in all": [], "unpruned, in all": []}
    for seed in range(_SEEDS):
        search = ["-m", "hydra/sweeper=optuna", f"hydra.sweeper.n_trials={_TRIALS}", *_SMALL_GPT]
        search += [*space, f"hydra.sweeper.sampler.seed={seed}", f"seed={seed}"]
        pruners = {"ASHA": "asha", "unpruned": "null"}
        for process in [
            bench.start(
                bench.launcher(
                    *search, f"hydra.sweeper.pruner={p}", f"hydra.sweep.dir=searches/{seed}/{n}"
                )
            )
            for n, p in pruners.items()
        ]:
            process.finish()
        trials = {name: _records(bench, f"searches/{seed}/{name}") for name in pruners}
        best = {name: min(map(_final_loss, each)) for name, each in trials.items()}
        print(
            f"seed {seed}: "
            + ", ".join(f"{name} reaches {loss:.4f}" for name, loss in best.items())
        )
        for name, each in trials.items():
            steps[f"{name}, until close"].append(_steps_until(each, _CLOSE * best["unpruned"]))
            steps[f"{name}, in all"].append(sum(trial["step"] for trial in each))
    for name, values in steps.items():
        print(f"{name}, by seed: {', '.join(f'{value:.0f}' for value in values)}")
    ratios = [
        Ratio("ASHA, until close", "unpruned, in all", 0.35),
        Ratio("ASHA, until close", "unpruned, until close"),
        Ratio("ASHA, in all", "unpruned, in all"),
    ]
    show(f"Steps to come within 1% of the unpruned best, with {title}", "steps", steps, ratios)


def _records(bench: Bench, folder: str) -> list[dict[str, Any]]:
    return list(json.loads(bench.run(python("launcher", "status", folder, "--json")).output))


def _final_loss(trial: dict[str, Any]) -> float:
    return float((trial["state"] == "completed" and trial["metrics"]["eval_loss"]) or "inf")


def _steps_until(trials: list[dict[str, Any]], loss: float) -> float:
    """Infinite if no trial gets there."""
    first = next((n for n, trial in enumerate(trials) if _final_loss(trial) <= loss), None)
    return float("inf") if first is None else sum(each["step"] for each in trials[: first + 1])


def mixed_search(bench: Bench) -> None:
    """Both get the same trials, from one seed of the random sampler."""
    search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "train.steps=5"]
    search += [f"hydra.sweeper.n_trials={_TRIALS}", f"hydra.sweeper.n_jobs={_AT_ONCE}"]
    search += ["hydra.sweeper.sampler.seed=0", "recipe.seconds=tag(log,interval(1,60))"]
    title = f"{_TRIALS} trials of 1 to 60 s, {_AT_ONCE} at once"
    bench.on_sandbox(partial(_beside_hydra, title, search, [], 0.5))


def packed_jobs(bench: Bench) -> None:
    sweep = ["-m", f"seed=range({_JOBS})", "train.steps=100"]
    title = f"{_JOBS} short jobs, in packs of {_PACK}"
    bench.on_sandbox(partial(_beside_hydra, title, sweep, [f"cluster.pack={_PACK}"], 0.3))


def _beside_hydra(title: str, both: Command, own: Command, target: float, bench: Bench) -> None:
    slurm = ("recipe=waiting", "hardware=cpu", "cluster=slurm", "cluster.wait=true")
    ours = bench.launcher(*both, *slurm, *own)
    theirs = python("benchmarks.hydra_app", *both, "hydra/launcher=submitit_slurm")
    path = os.pathsep.join(map(str, (ROOT, _HYDRA_PLUGINS)))
    contenders = {
        "launcher": lambda: bench.run(ours).seconds,
        "Hydra": lambda: bench.start(theirs, PYTHONPATH=path).finish().seconds,
    }
    show(title, "s", interleave(bench.rounds, contenders), [Ratio("launcher", "Hydra", target)])


def listing(bench: Bench) -> None:
    """Copies of one real run's record and config, in a folder for each day."""
    bench.run(bench.launcher("recipe=waiting", "train.steps=2", "hydra.run.dir=one"))
    for number in range(_RUNS):
        run = bench.folder / "outputs" / f"day-{number // 100}" / str(number)
        shutil.copytree(bench.folder / "one" / ".hydra", run / ".hydra")
        shutil.copy(bench.folder / "one" / "run.json", run)
    commands = {
        "runs": python("launcher", "runs"),
        "by a setting, sorted": python("launcher", "runs", "optimizer.lr<1", "--sort", "eval_loss"),
        "import torch": [sys.executable, "-c", "import torch"],
    }
    first = bench.run(commands["by a setting, sorted"]).seconds
    print(f"\nThe first time that it reads the settings, it takes {first:.1f} s.")
    contenders = {name: partial(_seconds, bench, command) for name, command in commands.items()}
    ratios = [Ratio(name, "import torch", 1) for name in commands if name != "import torch"]
    show(f"runs over {_RUNS:,} runs", "s", interleave(2 * bench.rounds, contenders), ratios)


def _seconds(bench: Bench, command: Command) -> float:
    return bench.run(command).seconds
