"""A run's `checkpoints/` folder: atomic saves, finding an intact checkpoint, and pruning."""

import copy
import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from launcher.base.errors import Failure, Refusal
from launcher.base.files import sync_folder
from launcher.base.notices import notice
from launcher.checkpoints import manifest
from launcher.checkpoints.frozen import are_frozen
from launcher.checkpoints.pieces import PieceTable, format_of, merge, relative_table
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.snapshot import Contents, PendingFile, contents_of
from launcher.checkpoints.tensorfile import check_dtypes, describe, write_tensors
from launcher.distributed.state import TrainState
from launcher.distributed.world import World
from launcher.records.settings import Settings


class _WriteResult(NamedTuple):
    """What one rank reports to rank 0 after writing its files."""

    step: int
    position: int  # that its `PieceTable` is relative to
    files: dict[str, Any]  # the size and checksum, by file name
    problem: str | None


class Store:
    """Writes, opens and prunes the checkpoints of one run, for `Checkpointer` and for a resume.

    Every rank has a store, and all open, write and prune together. Each rank writes its files to a
    hidden draft folder. Rank 0 then adds the manifest and renames the folder, so a checkpoint is
    either complete or absent. `heartbeat` is called during long reads and writes, to show the
    watchdog that the rank is alive.
    """

    def __init__(
        self, folder: Path, world: World, settings: Settings, heartbeat: Callable[[], None]
    ) -> None:
        self.folder = folder
        self.cost = settings.train.cost
        self.costs: dict[int, float] = {}  # each kept step's `train.cost`; inf if not evaluated
        self.interim: set[int] = set()  # the steps that are kept only until a later one is saved
        self.milestones: set[int] = set()  # those that are kept for good
        self.world = world
        self._settings = settings.checkpoint
        self._heartbeat = heartbeat
        # A collective that tries to rebuild damaged files of frozen weights. A resume sets it.
        self.rebuild: Callable[[Path, manifest.Manifest, list[str]], bool] = lambda *_: False

    def over(self, world: World) -> "Store":
        """Return a store for the same folder that communicates through another `World`."""
        store = copy.copy(self)
        store.world = world
        store.take_over(self)
        return store

    def take_over(self, other: "Store") -> None:
        """Copy what another store knows of the checkpoints in the folder."""
        self.costs, self.interim = dict(other.costs), set(other.interim)
        self.milestones = set(other.milestones)

    def claim(self, step: int) -> "Store | None":
        """Return a store in which this rank saves a step alone. Only the first to ask gets one."""
        store = self.over(World(0, 1, self.world.device))
        try:
            self._draft(step, store.world).mkdir(parents=True)
        except FileExistsError:
            return None
        return None if self.has(step) else store

    def has(self, step: int) -> bool:
        return (self.folder / manifest.folder_name(step)).exists()

    def age_of_regular(self) -> float | None:
        """The seconds since the newest checkpoint that is not an interim one was saved."""
        if regular := self.costs.keys() - self.interim:
            with suppress(OSError):
                folder = self.folder / manifest.folder_name(max(regular))
                return time.time() - folder.stat().st_mtime
        return None

    def _draft(self, step: int, writers: World) -> Path:
        return self.folder / f".{manifest.folder_name(step)}.by-{writers.size}.partial"

    def open_own(self) -> Reader | None:
        """Open the run's newest intact checkpoint. Return None if it has no checkpoint at all."""
        found = self.world.broadcast(manifest.newest_first(self.folder))
        return self.open_newest(found) if found else None

    def open_newest(self, choices: list[Path]) -> Reader:
        """Open the first intact checkpoint in `choices`. Each rank verifies some of its files."""
        world, faults = self.world, []
        for folder in world.broadcast(choices):
            contents, damaged = None, {}
            try:
                contents = manifest.read(folder)
                names = list(contents["files"])[world.rank :: world.size]
                damaged = manifest.damaged_files(folder, contents, names, self._heartbeat)
            except manifest.Damaged as error:
                damaged = {manifest.NAME: str(error)}
            damaged = {
                name: fault for rank in world.gather(damaged) for name, fault in rank.items()
            }
            if contents and damaged and are_frozen(damaged):
                damaged = {} if self.rebuild(folder, contents, list(damaged)) else damaged
            if damaged or contents is None:
                faults.append(next(iter(damaged.values())))
                continue
            for fault in faults:
                notice(f"warning: {fault}, so the earlier {folder.name} is used.")
            return Reader(folder, contents, self._heartbeat)
        raise Refusal(
            "\n".join(["no checkpoint is whole:", *faults, "Restore one, or start a new run."])
        )

    def continue_from(self, step: int) -> None:
        """Prepare to train on from `step`: delete drafts, and rename later, damaged checkpoints."""
        costs, interim, milestones = {}, set(), set()
        if self.world.rank == 0:
            for draft in self.folder.glob(".step-*"):
                shutil.rmtree(draft, ignore_errors=True)
            for path in manifest.newest_first(self.folder):
                if manifest.step_of(path) > step:
                    _rename_as_damaged(path)
            for saved_step, saved in manifest.readable_in(self.folder):
                costs[saved_step] = self.cost(manifest.evaluation_in(saved))
                if saved.get("interim"):
                    interim.add(saved_step)
                if saved.get("milestone") or self._settings.is_milestone(saved_step):
                    milestones.add(saved_step)
        known = self.world.broadcast((costs, interim, milestones))
        self.costs, self.interim, self.milestones = known

    def open_step(self, step: int) -> Reader:
        folder = self.folder / manifest.folder_name(step)
        return Reader(folder, manifest.read(folder))

    def save(self, step: int, state: TrainState) -> None:
        self.write(step, contents_of(state, self.world.rank))

    def write(self, step: int, contents: Contents) -> None:
        """Write and commit a checkpoint. If any rank fails, all ranks raise."""
        final, draft = self.folder / manifest.folder_name(step), self._draft(step, self.world)
        position, table = relative_table(contents.pieces)
        values = self._marked(step, contents.values)
        files, problem = {}, None
        try:
            files = self._write_own_files(contents, draft)
        except Exception as error:  # raising here would leave the other ranks in a collective
            problem = _describe_error(error)
        parts = self.world.collect(_WriteResult(step, position, files, problem))
        tables = self.world.collect_distinct(table)
        if len(steps := {part.step for part in parts}) > 1:
            problem = f"the ranks are at different steps, from {min(steps)} to {max(steps)}"
        elif self.world.rank == 0:
            problem = _commit(draft, final, parts, tables, values)
        if problem := self.world.broadcast(problem):
            raise Failure(
                f"{final} could not be written: {problem}. The earlier checkpoints are whole.\n"
                f"Make room, then: python -m launcher resume {self.folder.parent}"
            )
        self.costs[step] = self.cost(manifest.evaluation_in(values))
        if values.get("interim"):
            self.interim.add(step)
        if values.get("milestone"):
            self.milestones.add(step)

    def _marked(self, step: int, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """A milestone says so itself, so that a resume with other settings keeps it too."""
        if values.get("milestone") or self._settings.is_milestone(step):
            return {**values, "milestone": True, "interim": False}
        return values

    def dry_run(self, state: TrainState) -> int:
        """Run a save's checks without writing, so that an error shows early in the run.

        Returns the bytes that this rank would write.
        """
        contents = contents_of(state, self.world.rank)
        check_dtypes(contents.entries)
        size = sum(entry.nbytes for entry in contents.entries.values())
        position, table = relative_table(contents.pieces)
        positions, sizes = zip(*self.world.collect((position, size)), strict=True)
        tables = self.world.collect_distinct(table)
        if self.world.rank:
            return size
        merge(tables, positions)
        try:
            json.dumps(state.values, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise Failure(f"the run's state cannot be saved as JSON: {error}.") from None
        if (free := shutil.disk_usage(self.folder.parent).free) < sum(sizes):
            notice(
                f"warning: a checkpoint takes {sum(sizes) / 1e6:,.0f} MB, and the run's disk has "
                f"{free / 1e6:,.0f} MB free. Make room before the first save."
            )
        return size

    def amend_latest(self, values: Mapping[str, Any]) -> None:
        """Add an evaluation's results to the latest checkpoint, and make it a regular one."""
        values = self._marked(step := max(self.costs), values)
        if values.get("milestone"):
            self.milestones.add(step)
        self.costs[step] = self.cost(manifest.evaluation_in(values))
        if step in self.interim:
            self.interim.remove(step)
            values = {**values, "interim": False}
        is_new = values["evaluation"] or values.keys() & {"stop_reason", "interim"}
        if self.world.rank == 0 and is_new:
            saved = self.open_step(step)
            if (amended := {**saved.manifest, **values}) != saved.manifest:
                manifest.write(saved.folder, amended)

    def _write_own_files(self, contents: Contents, draft: Path) -> dict[str, Any]:
        live, frozen, _ = contents
        draft.mkdir(parents=True, exist_ok=True)
        files = {live.file: write_tensors(draft / live.file, live.entries, self._heartbeat)}
        if frozen.entries:
            files[frozen.file] = self._link_frozen(frozen, draft) or write_tensors(
                draft / frozen.file, frozen.entries, self._heartbeat
            )
        return files

    def _link_frozen(self, pending: PendingFile, draft: Path) -> dict[str, Any] | None:
        """Hard-link the latest checkpoint's file if it is identical, and return its checksum.

        A hard link takes no disk space, and each checkpoint stays complete when it is copied or
        when another is removed.
        """
        if not self.costs:
            return None
        latest = self.folder / manifest.folder_name(max(self.costs))
        with suppress(OSError, manifest.Damaged, KeyError):  # then the file is written anew
            recorded = manifest.read(latest)["files"][pending.file]
            status, committed = (latest / pending.file).stat(), (latest / manifest.NAME).stat()
            is_untouched = status.st_mtime_ns <= committed.st_mtime_ns
            is_whole = is_untouched and status.st_size == recorded["bytes"]
            if is_whole and describe(pending.entries, self._heartbeat) == recorded:
                (draft / pending.file).hardlink_to(latest / pending.file)
                return dict(recorded)
        return None

    def prune(self) -> None:
        """Remove the checkpoints that the settings do not keep."""
        best = manifest.best_first(self.costs)[: self._settings.keep_best]
        regular = sorted(self.costs.keys() - self.interim)
        surplus = {*regular[: -self._settings.keep], *self.interim}
        surplus -= {*best, *self.milestones, max(self.costs)}
        self.interim -= surplus
        self.costs = {step: cost for step, cost in self.costs.items() if step not in surplus}
        for step in surplus if self.world.rank == 0 else ():
            _remove(self.folder / manifest.folder_name(step))


def _commit(
    draft: Path,
    final: Path,
    parts: Sequence[_WriteResult],
    tables: Sequence[tuple[PieceTable, list[int]]],
    values: Mapping[str, Any],
) -> str | None:
    """Write the draft's manifest and rename it to `final`. Return an error message on failure."""
    try:
        if problem := next((part.problem for part in parts if part.problem), None):
            return problem
        files = {name: file for part in parts for name, file in part.files.items()}
        tensors = merge(tables, [part.position for part in parts])
        version = max(values.get("format", 1), format_of(tensors))
        manifest.write(draft, {**values, "format": version, "tensors": tensors, "files": files})
        sync_folder(draft)
        draft.rename(final)
        sync_folder(final.parent)
    except Exception as error:
        return _describe_error(error)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return None


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__


def _rename_as_damaged(folder: Path) -> None:
    """Free the name, since this step will be saved again. The user may want the remaining files."""
    earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    folder.rename(folder.with_name(f"{folder.name}.damaged{earlier or ''}"))


def _remove(folder: Path) -> None:
    """Rename before deleting, so that a crash cannot leave half a checkpoint under a valid name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")), ignore_errors=True)
