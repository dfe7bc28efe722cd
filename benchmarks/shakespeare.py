"""Train experiment=shakespeare under four engines: python -m benchmarks.shakespeare TEXT PICTURE"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.picture import Series, picture
from launcher.records.folder import RunFolder
from launcher.records.metrics import read_rows
from launcher.reports.table import as_text

_WAYS = (("ddp", "32"), ("colossalai", "16"), ("deepspeed", "bf16"), ("fsdp", "bf16"))


def main(text: str, destination: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        train = partial(_train, Bench(Path(folder), "auto", rounds=1), Path(text).absolute())
        rows, curves = [], []
        for run in pool.map(train, _WAYS):
            record = run.read()
            row = {key: record[key] for key in ("strategy", "precision", "compute_dtype")}
            skipped = record["step"] - record["updates"]
            rows.append({**row, "eval_loss": record["metrics"]["eval_loss"], "skipped": skipped})
            points = [
                (r["step"], r["eval_loss"]) for r in read_rows(run.metrics) if "eval_loss" in r
            ]
            curves.append(Series(f"{row['strategy']} at {row['precision']}", points))
    print(as_text(rows))
    Path(destination).write_text(picture(curves))


def _train(bench: Bench, text: Path, way: tuple[str, str]) -> RunFolder:
    strategy, precision = way
    run = RunFolder(bench.folder / strategy)
    choices = (f"strategy={strategy}", f"precision={precision}", f"hydra.run.dir={run.path}")
    bench.run(bench.launcher("experiment=shakespeare", f"recipe.text={text}", *choices))
    return run


if __name__ == "__main__":
    main(*sys.argv[1:])
