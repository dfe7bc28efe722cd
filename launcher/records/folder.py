"""The paths in a run's folder, and locked access to its record, run.json."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal, too_new
from launcher.base.files import locked, read_bytes, write_json
from launcher.records.reading import DamagedFile, read_stored
from launcher.records.record import FORMAT, Record, State, now

_RESERVE_BYTES = 64 << 10
_thread_lock = threading.RLock()  # a POSIX file lock excludes other processes, but not threads


class RunFolder:
    """One run's folder. Commands and ranks read and change its `Record` only through this class."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self._last_seen: dict[str, Any] | None = None

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def private(self) -> Path:
        return self.path / ".launcher"

    @property
    def pinned_checkpoints(self) -> Path:
        """Those that an evaluation reads."""
        return self.private / "checkpoints"

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def slurm_log(self, record: Record) -> Path | None:
        """The path of the batch script's output, if the run was submitted to SLURM."""
        if not (record.slurm_logs and record.job_id):
            return None
        return Path(os.path.normpath(self.path / record.slurm_logs / f"{record.job_id}_0_log.out"))

    def planned_in(self) -> Path:
        """The folder in the stored plan, which differs if the run has been copied or moved."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Path(json.loads(read_bytes(self.private / "plan.json"))["folder"])
        return self.path

    def original(self) -> Path | None:
        """The run that this one is a copy of, if that is still there."""
        with suppress(OSError):
            if not (planned := self.planned_in()).samefile(self.path):
                return planned
        return None

    def create(self, record: Record) -> None:
        for folder in (self.private, self.path / "logs", self.path / ".hydra"):
            folder.mkdir(parents=True, exist_ok=True)
        self._write(record)

    def _write(self, record: Record) -> None:
        write_json(self.record, values := record.as_json())
        self._last_seen = values

    def read(self) -> dict[str, Any]:
        """Return the record as JSON, or the last one seen if the file has since been damaged."""
        try:
            self._last_seen = read_stored(self.record, self._parse, "`resume` writes a new one.")
        except DamagedFile:
            if self._last_seen is None:
                raise
        return self._last_seen

    def _parse(self, contents: bytes) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(contents)
        if (version := int(values["format"])) > FORMAT:
            raise too_new(self.record, version, FORMAT)
        return values

    def load(self) -> Record:
        return Record.from_json(self.read())

    @contextmanager
    def editing(self, patience: float = 60) -> Iterator[Record]:
        """Yield the record under a lock against threads and processes, and then write it back."""
        self.private.mkdir(exist_ok=True)
        with _thread_lock, locked(self.private / "record.lock", patience):
            record = self.load()
            yield record
            self._write(record)

    def update(self, **fields: Any) -> None:
        with self.editing() as record:
            vars(record).update(fields)

    def end(self, state: State, **fields: Any) -> None:
        """Record how the run ended. The first call wins, since the first error causes the rest."""
        (self.private / "reserve").unlink(missing_ok=True)
        if not self.load().is_active:  # so that a thousand ranks do not queue for the lock
            return
        with self.editing() as record:
            if record.is_active:
                cancelled = state == "stopped" and record.cancel_requested
                vars(record).update(fields, state="cancelled" if cancelled else state, ended=now())

    def check_not_lost(self, record: Record) -> None:
        """For a run with no checkpoint: refuse to restart at step 0 if it once had one."""
        # Release 0.1 did not record its saves, but a run that ended cleanly had made one.
        ended_well = record.state in ("completed", "stopped", "cancelled") and not record.reason
        step = record.saved_step or (record.step if ended_well else 0)
        weights = next(self.path.glob("model.safetensors*"), None)
        if step or weights:
            start = f", from its weights with checkpoint.init_from={weights}"
            raise Refusal(
                f"{self.checkpoints} is empty or gone, so resuming would start at step 0 and "
                f"overwrite the results of {step or 'its'} steps.\nRestore the checkpoints, or "
                f"start a new run{start if weights and weights.suffix != '.json' else ''}"
            )

    @contextmanager
    def training(self) -> Iterator[bool]:
        """Lock other processes out of training here. Yields False if the disk has no locks."""
        with ExitStack() as stack:
            try:
                exclusive = stack.enter_context(locked(self.private / "training.lock", patience=30))
            except TimeoutError:
                raise Refusal(
                    f"another process is training in {self.path}.\n"
                    f"Stop it first: python -m launcher cancel {self.path}"
                ) from None
            # Reserve room to record an error on a full disk. Zeros could be compressed away.
            with suppress(OSError):
                (self.private / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
            yield exclusive
