"""What must not grow with the data or with the length of a run."""

import itertools
import shutil
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.bench import Bench, Usage, interleave
from benchmarks.figures import Ratio, show
from benchmarks.turns import until_first_step
from launcher.checkpoints import manifest
from launcher.records.metrics import read_rows

_SMALL, _LARGE, _FAR, _BATCH = 10**4, 10**8, 10**6, 32
_TEXT_BYTES = 10**9
_LONG = 100_000


def many_samples(bench: Bench) -> None:
    def start(size: int) -> Usage:
        return until_first_step(bench, bench.launcher(*_samples(size), "train.steps=2"))

    def resume(size: int, step: int, checkpoint: Path) -> Usage:
        rest = (f"checkpoint.load={checkpoint}", f"train.steps={step + 2}")
        return until_first_step(bench, bench.launcher(*_samples(size), *rest))

    contenders = {
        "start, small": partial(start, _SMALL),
        "start, 100 M": partial(start, _LARGE),
        "resume, small": partial(resume, _SMALL, 10, _checkpoint(bench, _SMALL, 10)),
        "resume, 100 M": partial(resume, _LARGE, _FAR, _checkpoint(bench, _LARGE, _FAR)),
    }
    title = "100 M samples, resumed at step 1,000,000"
    _show_starts(title, interleave(bench.rounds, contenders), "100 M", "small")


def token_shards(bench: Bench) -> None:
    """The files are sparse, so they take no room. A terabyte is 1,024 of them, and a gigabyte 2."""
    contenders = {}
    for name, files, size in (("1 GB", 1, 1 << 29), ("1 TB", 512, 1 << 30)):
        (folder := bench.folder / f"shards-{files}").mkdir()
        for source, number in itertools.product("ab", range(files)):
            with (folder / f"{source}-{number}.bin").open("wb") as file:
                file.truncate(size)
        job = partial(bench.launcher, "recipe=shards", f"recipe.folder={folder}", "train.steps=12")
        bench.run(job("train.steps=10", f"hydra.run.dir={folder}/run"))
        contenders[f"start, {name}"] = partial(until_first_step, bench, job())
        resume = job(f"checkpoint.load={folder}/run")
        contenders[f"resume, {name}"] = partial(until_first_step, bench, resume)
    _show_starts("a mixture of token shards", interleave(bench.rounds, contenders), "1 TB", "1 GB")


def _show_starts(case: str, usages: dict[str, list[Usage]], large: str, small: str) -> None:
    ratios = [Ratio(f"{what}, {large}", f"{what}, {small}", 1.2) for what in ("start", "resume")]
    for title, unit, field in (
        ("Time to first step", "s", "seconds"),
        ("Peak host memory", "MB", "peak_memory"),
    ):
        figures = {name: [getattr(one, field) for one in each] for name, each in usages.items()}
        show(f"{title}: {case}", unit, figures, ratios)


def _samples(size: int) -> tuple[str, ...]:
    return "recipe=many_samples", f"recipe.size={size}"


def _checkpoint(bench: Bench, size: int, step: int) -> Path:
    """A real checkpoint of step 1, its counters moved on to `step`."""
    run = bench.folder / f"run-{size}"
    bench.run(bench.launcher(*_samples(size), "train.steps=1", f"hydra.run.dir={run}"))
    (folder,) = manifest.newest_first(run / "checkpoints")
    moved = {"step": step, "updates": step, "position": {"epoch": 0, "offset": step * _BATCH}}
    manifest.write(folder, {**manifest.read(folder), **moved})
    return folder


def large_text(bench: Bench) -> None:
    piece, path = "".join(topics.values()).encode(), bench.folder / "large.txt"
    with path.open("wb") as file:
        while file.tell() < _TEXT_BYTES:
            file.write(piece)

    def peak(*overrides: str) -> float:
        shutil.rmtree(bench.folder / "cache", ignore_errors=True)  # so that it encodes the text
        short = ("train.steps=20", "recipe.eval_characters=10000")
        return bench.run(bench.launcher(*short, *overrides)).peak_memory

    contenders = {"1 GB text": partial(peak, f"recipe.text={path}"), "default text": partial(peak)}
    peaks = interleave(bench.rounds, contenders)
    peaks["the file"] = [path.stat().st_size] * bench.rounds
    ratios = [Ratio("1 GB text", "the file", 0.5), Ratio("1 GB text", "default text")]
    show("Peak host memory of char_lm", "MB", peaks, ratios)


def long_run(bench: Bench) -> None:
    early, late = f"step {_LONG // 100}", f"step {_LONG}"
    peaks: dict[str, list[float]] = {early: [], late: []}
    for number in range(bench.rounds):
        run = bench.folder / f"run-{number}"
        bench.run(bench.launcher("recipe=mlp", f"train.steps={_LONG}", f"hydra.run.dir={run}"))
        for row in read_rows(run / "metrics.jsonl"):
            peaks.get(f"step {row['step']}", []).append(row["peak_memory"])
    show("Peak memory in a long run", "MB", peaks, [Ratio(late, early, 1.01)])
