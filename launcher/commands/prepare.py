"""Run a recipe's `prepare` here and now, for compute nodes that have no network."""

from pathlib import Path

from launcher.base.errors import Exit, labelled
from launcher.base.notices import collecting
from launcher.commands.arguments import add_overrides, parser_for
from launcher.config.compose import Composer
from launcher.config.overrides import expand
from launcher.config.planning import unchecked_plan
from launcher.config.resolving import resolve
from launcher.records.entering import set_hydra_config


def main(argv: list[str]) -> int:
    parser = parser_for("prepare", __doc__)
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="prepare a whole sweep")
    args = parser.parse_intermixed_args(argv)
    composer = Composer(args.config_dir)
    prepared = []
    for overrides in expand(args.overrides, composer.loader) if args.multirun else [args.overrides]:
        plan = unchecked_plan(resolve(composer.compose(overrides), Path.cwd()), Path.cwd())
        if plan.settings.recipe not in prepared:
            from launcher.worker.recipes import build_recipe

            prepared.append(plan.settings.recipe)
            set_hydra_config(plan)
            recipe = build_recipe(plan)
            with collecting([]) as notices:
                recipe.check()
                recipe.prepare()
            for message in notices:
                print(labelled("notice", message))
            print(f"prepared {plan.choice('recipe')}")
    return Exit.OK
