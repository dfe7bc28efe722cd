"""Command-line arguments that several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def parser_for(command: str, description: str | None, *, folder: bool = False) -> ArgumentParser:
    parser = ArgumentParser(f"python -m launcher {command}", description=description)
    if folder:
        parser.add_argument("dir", nargs="?", help="a run or a sweep; by default, the latest")
    return parser


def add_folders(parser: ArgumentParser) -> None:
    text = "runs, sweeps, or folders above them; by default, the latest run or sweep"
    parser.add_argument("dirs", nargs="*", metavar="dir", help=text)


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="key=value, as for training")
    parser.add_argument("--config-dir", "-cd", help="another folder of config groups")


def split_folder(args: Namespace) -> Namespace:
    """If no folder was given, argparse has taken the first override for it. Move that back."""
    if args.dir and "=" in args.dir and not Path(args.dir).is_dir():
        args.dir, args.overrides = None, [args.dir, *args.overrides]
    return args
