"""Write a starter project: a recipe, an experiment, a SLURM site file and a plugin."""

import shlex
from pathlib import Path

from launcher.base.errors import Exit, Refusal, some
from launcher.base.shipped import PACKAGE
from launcher.commands.arguments import parser_for

_STARTER = PACKAGE / "starter"


def main(argv: list[str]) -> int:
    parser = parser_for("init", __doc__)
    parser.add_argument("dir", help="a new folder, or one that has none of the starter's files")
    folder = Path(parser.parse_args(argv).dir).expanduser()
    names = sorted(
        path.relative_to(_STARTER)
        for path in _STARTER.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    )
    if taken := [str(name) for name in names if (folder / name).exists()]:
        raise Refusal(f"{folder} already has {some(taken)}.\nChoose another folder.")
    for name in names:
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes((_STARTER / name).read_bytes())
        except OSError as error:
            raise Refusal(f"{folder / name} cannot be written: {error.strerror}.") from None
        print(f"wrote {folder / name}")
    print(f"\nnext: cd {shlex.quote(str(folder))} && python -m launcher experiment=first")
    return Exit.OK
