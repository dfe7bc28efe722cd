"""Write what the recipe predicts for each held-out sample, in order. It trains nothing."""

from pathlib import Path

from launcher.base.errors import Refusal
from launcher.base.libraries import require
from launcher.commands.arguments import parser_for
from launcher.commands.evaluate import evaluate, parse_arguments
from launcher.commands.launch import on_rank_zero
from launcher.reports.display import shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("predict", __doc__, folder=True)
    parser.add_argument("--to", required=True, help="a new .jsonl or .parquet file")
    parser.set_defaults(command="predict", json=False)
    args = parse_arguments(parser, argv)
    args.to = str(path := Path(args.to).expanduser().absolute())

    def predict() -> int:
        _check_file(path)
        status = evaluate(args)
        if path.exists():
            print(f"predictions: {shown_path(path)}")
        return status

    return on_rank_zero(predict)


def _check_file(path: Path) -> None:
    if path.suffix not in (".jsonl", ".parquet"):
        raise Refusal(f"--to {path.name} names no format.\nEnd it in .jsonl or .parquet.")
    if path.suffix == ".parquet":
        require("--to FILE.parquet", "pyarrow")
    if path.exists():
        raise Refusal(f"{path} exists.\nGive another name, or remove it.")
