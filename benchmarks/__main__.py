"""Usage: python -m benchmarks [hardware=cpu|cuda] [only=NAME,...] [rounds=N]"""

import sys
import tempfile
from pathlib import Path

from benchmarks import (
    fine_tuning,
    large,
    memory,
    post_training,
    restarting,
    scale,
    sharding,
    starting,
    steps,
    studies,
    submitting,
)
from benchmarks.bench import Bench
from launcher.base.errors import Exit, labelled, suggest

BENCHMARKS = {
    "mlp": steps.mlp,
    "callbacks": steps.callbacks,
    "gpt": steps.gpt,
    "engines": steps.engines,
    "fine_tuning": fine_tuning.beside_trainer,
    "logits": post_training.logits,
    "post_training": post_training.beside_trl,
    "memory": memory.engines,
    "sharding": sharding.simulated_peaks,
    "pause": large.pause,
    "two_ranks": large.two_ranks,
    "estimates": large.estimates,
    "many_ranks": large.many_ranks,
    "restart": restarting.restart,
    "kills": restarting.kills,
    "month": restarting.month,
    "sweep": starting.sweep,
    "questions": starting.questions,
    "first_step": starting.first_step,
    "slurm": submitting.thousand_jobs,
    "pruning": studies.pruning,
    "search": studies.mixed_search,
    "pack": studies.packed_jobs,
    "runs": studies.listing,
    "samples": scale.many_samples,
    "shards": scale.token_shards,
    "text": scale.large_text,
    "long_run": scale.long_run,
}


def main(arguments: list[str]) -> Exit:
    settings = {"hardware": "cpu", "only": ",".join(BENCHMARKS), "rounds": "3"}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key not in settings:
            return _refuse(f"{key} is not a setting. {suggest(key, settings)}")
        settings[key] = value
    names = settings["only"].split(",")
    for name in names:
        if name not in BENCHMARKS:
            return _refuse(f"{name} is not a benchmark. {suggest(name, BENCHMARKS)}")
    if settings["hardware"] not in ("cpu", "cuda"):
        return _refuse("hardware must be cpu or cuda.")
    if not settings["rounds"].isdigit() or not int(settings["rounds"]):
        return _refuse("rounds must be a whole number of at least 1.")

    print("Each figure is a median, with its quartiles in brackets.")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            BENCHMARKS[name](Bench(Path(folder), settings["hardware"], int(settings["rounds"])))
    return Exit.OK


def _refuse(message: str) -> Exit:
    print(labelled("error", f"{message}\n{__doc__}"), file=sys.stderr)
    return Exit.REFUSED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
