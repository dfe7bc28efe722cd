"""A large sweep on a private SLURM cluster. Its jobs are held, so none of them starts."""

import json
import shutil
import sys
from functools import partial

from benchmarks.bench import ROOT, Bench, interleave, python
from benchmarks.figures import Ratio, show
from launcher.config.source import SETTINGS
from launcher.records.settings import default_config

_JOBS = 1000
_COMPOSE = f"""
import sys, hydra
with hydra.initialize_config_dir(sys.argv[1], version_base="1.3"):
    for seed in range({_JOBS}):
        hydra.compose("config", [f"seed={{seed}}", "cluster=slurm"])
"""


def thousand_jobs(bench: Bench) -> None:
    bench.on_sandbox(_measure, gpus=2)


def _measure(bench: Bench) -> None:
    def seconds_of(*command: str) -> float:
        return bench.run(list(command)).seconds

    conf = shutil.copytree(ROOT / "conf", bench.folder / "plain-conf")
    (conf / f"{SETTINGS}.yaml").write_text(json.dumps(default_config()))  # for Hydra on its own
    held = ("cluster=slurm", "+cluster.extra.hold=true")
    contenders = {
        "launcher": partial(seconds_of, *bench.launcher("-m", *held, f"seed=range({_JOBS})")),
        "Hydra": partial(seconds_of, sys.executable, "-c", _COMPOSE, str(conf)),
    }
    seconds = interleave(bench.rounds, contenders)
    title = f"Checking and submitting {_JOBS} jobs, against composing their configs"
    show(title, "s", seconds, [Ratio("launcher", "Hydra", 0.25)])

    bench.run(bench.launcher(*held, "hydra.run.dir=one"))  # the latest in outputs/ is a sweep
    contenders = {
        f"{_JOBS} jobs": partial(seconds_of, *python("launcher", "status")),
        "1 job": partial(seconds_of, *python("launcher", "status", "one")),
    }
    seconds = interleave(3 * bench.rounds, contenders)
    show("status", "s", seconds, [Ratio(f"{_JOBS} jobs", "1 job", 3)])
