"""Print what a rank has printed. For a sweep, each job's lines follow a heading."""

import sys
import time
from pathlib import Path

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.records.outputs import find
from launcher.reports.display import shown_path

_PAUSE_SECONDS = 0.25
_ASK_SECONDS = 3.0


def main(argv: list[str]) -> int:
    parser = parser_for("logs", __doc__, folder=True)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the runs end")
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args(argv)
    _, runs = find(args.dir)
    records = liveness.observe(runs)
    ranks = max(record.world_size for record in records)
    if not (0 <= args.rank < ranks or any(run.log(args.rank).exists() for run in runs)):
        raise Refusal(f"there is no rank {args.rank}.\nUse --rank 0 to {ranks - 1}.")

    printer, asked = _Printer(headings=len(runs) > 1), time.monotonic()
    while True:
        for run, record in zip(runs, records, strict=True):
            log = run.log(args.rank)
            if not (log.exists() or record.alive):  # a job that died before Python started
                log = run.slurm_log(record) or log
            printer.catch_up(log)
        if not (args.follow and any(record.alive for record in records)):
            break
        time.sleep(_PAUSE_SECONDS)
        if time.monotonic() > asked + _ASK_SECONDS:
            records, asked = liveness.observe(runs), time.monotonic()
    if printer.last is None:
        print(f"rank {args.rank} has printed nothing yet", file=sys.stderr)
    return Exit.OK


class _Printer:
    """Prints what has been added to each log since it last looked."""

    def __init__(self, headings: bool) -> None:
        self.headings = headings
        self.last: Path | None = None
        self._done: dict[Path, int] = {}

    def catch_up(self, path: Path) -> None:
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._done.get(path, 0))
            while chunk := file.read(1 << 16):
                if self.headings and self.last != path:
                    print(f"==> {shown_path(path)} <==", flush=True)
                self.last = path
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
            self._done[path] = file.tell()
