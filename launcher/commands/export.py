"""Write a run's results from any of its checkpoints, or from the mean of several."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher.base.errors import Exit, Refusal, labelled
from launcher.base.files import write_json
from launcher.base.libraries import import_torch
from launcher.base.notices import collecting
from launcher.checkpoints import manifest
from launcher.commands.arguments import parser_for
from launcher.records.outputs import find, is_sweep
from launcher.records.plan import Plan
from launcher.records.stored import load_plan
from launcher.reports.display import shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("export", __doc__, folder=True)
    parser.add_argument(
        "--checkpoint",
        help="a step, best, last or a checkpoint's path; of several, with commas, their mean",
    )
    parser.add_argument("--to", required=True, help="a new or empty folder")
    args = parser.parse_args(argv)
    source, runs = find(args.dir)
    if is_sweep(source):
        raise Refusal(f"{source} is a sweep.\nGive one of its jobs, such as {runs[0].path}")
    plan, folder = load_plan(source), Path(args.to).expanduser().absolute()
    checkpoints = chosen_checkpoints(plan, args.checkpoint and args.checkpoint.split(","))
    if (has_existed := folder.exists()) and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(f"--to {args.to} is not empty.\nGive a new folder, or remove that one.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _export(plan, checkpoints, folder)
    except BaseException:  # half an export could pass for a whole one
        shutil.rmtree(folder, ignore_errors=True)
        if has_existed:
            folder.mkdir(exist_ok=True)
        raise
    names = ", ".join(map(shown_path, checkpoints))
    print(f"exported {'the mean of ' * (len(checkpoints) > 1)}{names}")
    print(f"results: {shown_path(folder)}")
    return Exit.OK


def chosen_checkpoints(plan: Plan, names: Sequence[object] | None) -> list[Path]:
    """Without names: the one that the run has exported or, until it has, its latest."""
    record = plan.run.load()
    usual = record.exported_step if record.state == "completed" else None
    found = [manifest.named(plan.run.path, str(n), plan.train) for n in names or [usual or "last"]]
    for twice in (path for path in found if found.count(path) > 1):
        raise Refusal(f"{twice} is named twice.\nName each checkpoint of a mean once.")
    return found


def _export(plan: Plan, checkpoints: list[Path], folder: Path) -> None:
    import_torch()
    from launcher.records.entering import set_hydra_config
    from launcher.reloading import export

    set_hydra_config(plan)
    with collecting([]) as notices:
        export(plan, checkpoints, folder)
    for message in (each for each in notices if each not in plan.run.load().notices):
        print(labelled("notice", message))
    origin = {"run": str(plan.run.path), "checkpoints": list(map(str, checkpoints))}
    write_json(folder / "export.json", origin)
