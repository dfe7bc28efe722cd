"""The default command: one run, or a sweep with -m."""

from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Exit, Refusal
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.config.compose import Composer
from launcher.config.continuation import resolve_job
from launcher.config.errors import readable_errors
from launcher.config.hydra_internals import get_args_parser
from launcher.config.planning import draft_plan
from launcher.records.outputs import claim


def main(argv: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "python -m launcher"
    parser.usage = "%(prog)s [-m] [OVERRIDES], or %(prog)s --help"
    args = parser.parse_intermixed_args(argv)
    if args.config_path or args.experimental_rerun:
        raise Refusal(
            "--config-path and --experimental-rerun are not supported.\n"
            "Use --config-dir for your own options, and `resume` to continue a run."
        )
    composer = Composer(args.config_dir, args.config_name)
    if _show_information(composer, parser, args):
        return Exit.OK
    return on_rank_zero(lambda: _train(composer, args.overrides, args.multirun))


def _show_information(composer: Composer, parser: ArgumentParser, args: Namespace) -> bool:
    """Handle --help, --cfg, --info and the like. Returns False if none was given."""
    hydra, name = composer.hydra, composer.config_name
    with readable_errors():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, args.overrides)
        else:
            return False
    return True


def _train(composer: Composer, overrides: list[str], multirun: bool) -> int:
    multirun = multirun or "hydra.mode=MULTIRUN" in overrides
    config = None if multirun else composer.compose(overrides)
    if config is None or config.hydra.mode == RunMode.MULTIRUN:
        config = composer.compose(overrides, RunMode.MULTIRUN)
        with _claim(config.hydra.sweep) as folder:
            if config.hydra.sweeper["_target_"].endswith(".BasicSweeper"):
                from launcher.commands.sweep import sweep

                return sweep(composer, config, folder)
            from launcher.commands.search import start_search

            return start_search(composer, overrides, config, folder)
    with _claim(config.hydra.run) as folder:
        plans = check_plans([draft_plan(resolve_job(composer, config, folder), folder)], folder)
        callbacks = HydraCallbacks(config)
        with callbacks.around(multirun=False):
            return report_results(folder) if launch(plans, folder, callbacks) else Exit.OK


def _claim(node: DictConfig) -> AbstractContextManager[Path]:
    """Reserve the output folder. One named after the time is renamed if it is already taken."""
    with readable_errors():
        timed = "${now:" in str(OmegaConf.to_container(node))
        return claim(Path(str(node.dir)), may_rename=timed)
