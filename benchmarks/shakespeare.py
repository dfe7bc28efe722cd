"""Train experiment=shakespeare under four engines: python -m benchmarks.shakespeare TEXT PICTURE"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from launcher.reports.charts import CHART_STYLE, HEIGHT, WIDTH, Series, draw, stroke
from launcher.reports.table import as_text
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import read_rows

_WAYS = (("ddp", "32"), ("colossalai", "16"), ("deepspeed", "bf16"), ("fsdp", "bf16"))


def main(text: str, picture: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        train = partial(_train, Bench(Path(folder), "auto", rounds=1), Path(text).absolute())
        rows, curves = [], []
        for number, run in enumerate(pool.map(train, _WAYS)):
            record = run.read()
            row = {key: record[key] for key in ("strategy", "precision", "compute_dtype")}
            skipped = record["step"] - record["updates"]
            rows.append({**row, "eval_loss": record["metrics"]["eval_loss"], "skipped": skipped})
            points = [
                (r["step"], r["eval_loss"]) for r in read_rows(run.metrics) if "eval_loss" in r
            ]
            curves.append(Series(number, f"{row['strategy']} at {row['precision']}", points))
    print(as_text(rows))
    Path(picture).write_text(_picture(curves))


def _train(bench: Bench, text: Path, way: tuple[str, str]) -> RunFolder:
    strategy, precision = way
    run = RunFolder(bench.folder / strategy)
    choices = (f"strategy={strategy}", f"precision={precision}", f"hydra.run.dir={run.path}")
    bench.run(bench.launcher("experiment=shakespeare", f"recipe.text={text}", *choices))
    return run


def _picture(curves: list[Series]) -> str:
    legend = "".join(
        f'<path d="M330 {30 + 16 * line.number}h28" {stroke(line.number)}/>'
        f'<text x="364" y="{34 + 16 * line.number}">{line.label}</text>'
        for line in curves
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="720" '
        f'font-family="sans-serif" color="black"><style>{CHART_STYLE}</style>'
        f'<rect width="100%" height="100%" fill="white"/>{draw(curves)}{legend}</svg>\n'
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
