"""When to save, how a checkpoint appears all at once, and which ones to keep."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.base.errors import Failure
from launcher.base.files import sync_folder
from launcher.checkpoints import manifest
from launcher.checkpoints.pieces import collect, merge
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.tensorfile import write_tensors
from launcher.runs.plan import Plan
from launcher.training.learner import Learner
from launcher.training.progress import Progress


class Saver:
    def __init__(
        self, plan: Plan, learner: Learner, data_size: int | None, beat: Callable[[], None]
    ) -> None:
        self.folder = plan.run.checkpoints
        self.last_step = 0
        self._plan = plan
        self._settings = plan.checkpoint
        self._learner = learner
        self._beat = beat
        self._saved_at = time.monotonic()
        self._losses: dict[int, float] = {}  # of the kept checkpoints, by step; inf if unknown
        self._groups_at_start = self._groups()
        optimizer = type(learner.strategy.optimizer)
        # What must be the same for a run to go on from a checkpoint.
        self.identity = {
            "seed": plan.config["seed"],
            "shuffle": plan.train.shuffle,
            "data_size": data_size,
            "optimizer": optimizer.__qualname__,
            "frozen": sorted(learner.frozen),
        }

    def find_existing(self) -> None:
        """Take over the checkpoints in the folder, and clear away unfinished ones."""
        world, losses = self._learner.world, {}
        if world.rank == 0:
            for draft in self.folder.glob(".step-*"):
                shutil.rmtree(draft, ignore_errors=True)
            for path in manifest.newest_first(self.folder):
                try:
                    saved = manifest.read(path)
                except manifest.Damaged:
                    continue
                losses[saved["step"]] = _or_inf(saved["eval_loss"])
        self._losses = world.broadcast(losses)

    def is_overdue(self) -> bool:
        """Clocks differ, so the ranks must agree on this."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self, progress: Progress) -> bool:
        every = self._settings.every
        if every and progress.step % every == 0:
            return True
        if progress.eval_loss is None or not self._settings.keep_best:
            return False
        return progress.eval_loss < min(self._losses.values(), default=math.inf)

    def latest(self) -> Reader:
        folder = self.folder / manifest.folder_name(max(self._losses))
        return Reader(folder, manifest.read(folder))

    def save(self, progress: Progress) -> None:
        """All ranks call it, and it returns once the checkpoint is whole."""
        loss = _or_inf(progress.eval_loss)
        if progress.step not in self._losses:
            self._write(progress)
        elif loss < self._losses[progress.step] and self._learner.world.rank == 0:
            # It was saved at a stop, before this step's evaluation.
            saved = self.latest()
            manifest.write(saved.folder, {**saved.manifest, **_results(progress)})
        self._losses[progress.step] = min(loss, self._losses.get(progress.step, math.inf))
        self._prune()
        self._saved_at = time.monotonic()

    def _write(self, progress: Progress) -> None:
        learner, world = self._learner, self._learner.world
        final = self.folder / manifest.folder_name(progress.step)
        draft = final.with_name(f".{final.name}.partial")
        learner.strategy.settle()
        pieces, problem, written = collect(learner), None, {}
        try:
            draft.mkdir(parents=True, exist_ok=True)
            written = write_tensors(draft / pieces.file, pieces.entries, self._beat)
        except OSError as error:
            problem = error.strerror
        ranks = world.gather((problem, {pieces.file: written}, pieces.index, pieces.scalars))
        problems, files, indexes, scalars = zip(*ranks, strict=True)
        problem = next(filter(None, problems), None)
        if world.rank == 0:
            try:
                if problem is None:
                    contents = {
                        "tensors": merge(list(indexes)),
                        "optimizer_scalars": {k: v for part in scalars for k, v in part.items()},
                        "files": {k: v for part in files for k, v in part.items()},
                    }
                    manifest.write(draft, {**self._describe(progress), **contents})
                    sync_folder(draft)
                    draft.rename(final)
                    sync_folder(self.folder)
            except OSError as error:
                problem = error.strerror
            shutil.rmtree(draft, ignore_errors=True)
        if problem := world.broadcast(problem):
            raise Failure(
                f"{final} could not be written: {problem}. The earlier checkpoints are whole.\n"
                f"Make room, then: python -m launcher resume {self._plan.folder}"
            )

    def _describe(self, progress: Progress) -> dict[str, Any]:
        scaler = self._learner.strategy.precision.scaler
        # Some optimizers keep a running value in their groups. The rest comes from the config.
        changed = [
            {key: value for key, value in now.items() if key not in start or value != start[key]}
            for start, now in zip(self._groups_at_start, self._groups(), strict=True)
        ]
        return {
            "step": progress.step,
            "updates": progress.updates,
            "position": asdict(progress.position),
            "schedule": {"updates": progress.updates, "steps": self.last_step},
            "loss_scale": scaler.state_dict() if scaler else None,
            **_results(progress),
            **self.identity,
            "written_by": self._plan.headline(),
            "aliases": self._learner.aliases,
            "optimizer_groups": changed,
        }

    def _groups(self) -> list[dict[str, Any]]:
        """The plain values in the optimizer's groups, apart from the rate, which is scheduled."""
        return [
            {
                key: value
                for key, value in group.items()
                if isinstance(value, int | float) and not key.endswith("lr")
            }
            for group in self._learner.strategy.optimizer.param_groups
        ]

    def _prune(self) -> None:
        keep = set(sorted(self._losses)[-self._settings.keep :])
        best = min(self._losses, key=self._losses.__getitem__)
        if self._settings.keep_best and self._losses[best] < math.inf:
            keep.add(best)
        for step in self._losses.keys() - keep:
            del self._losses[step]
            if self._learner.world.rank == 0:
                _remove(self.folder / manifest.folder_name(step))


def _results(progress: Progress) -> dict[str, Any]:
    loss = _or_inf(progress.eval_loss)
    return {"eval_loss": loss if loss < math.inf else None, "metrics": progress.metrics}


def _or_inf(loss: float | None) -> float:
    return loss if loss is not None and math.isfinite(loss) else math.inf


def _remove(folder: Path) -> None:
    """It loses its name first, so that a crash cannot leave half a checkpoint under it."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")), ignore_errors=True)
