"""Run a recipe's `prepare` here and now, for compute nodes that have no network."""

from pathlib import Path

from launcher.base.errors import Exit
from launcher.commands.arguments import add_overrides, parser_for
from launcher.config.compose import Composer, resolve
from launcher.config.overrides import expand
from launcher.config.schema import typed


def main(argv: list[str]) -> int:
    parser = parser_for("prepare", __doc__)
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="prepare a whole sweep")
    args = parser.parse_intermixed_args(argv)
    composer = Composer(args.config_dir)
    prepared = []
    for overrides in expand(args.overrides, composer.loader) if args.multirun else [args.overrides]:
        job = resolve(composer.compose(overrides), Path.cwd())
        config = typed(job.config)
        if config["recipe"] not in prepared:
            from launcher.training.session import build_recipe

            prepared.append(config["recipe"])
            recipe = build_recipe(config)
            recipe.check()
            recipe.prepare()
            print(f"prepared recipe={job.choices['recipe']}")
    return Exit.OK
