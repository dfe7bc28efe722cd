"""A run's folder, and the record in it: run.json."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal, too_new
from launcher.base.files import locked, write_json
from launcher.runs.record import FORMAT, Record, State, now

_RESERVE_BYTES = 64 << 10
_threads = threading.RLock()  # a POSIX lock keeps out other processes only


class RunFolder:
    """The files of one run, and the locked ways of changing its record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.private = path / ".launcher"

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def slurm_log(self, record: Record) -> Path | None:
        """What the batch script printed, if the run was submitted."""
        if not (record.slurm_logs and record.job_id):
            return None
        return Path(os.path.normpath(self.path / record.slurm_logs / f"{record.job_id}_0_log.out"))

    def create(self, record: Record) -> None:
        for folder in (self.private, self.path / "logs", self.path / ".hydra"):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(self.record, record.as_json())

    def read(self) -> dict[str, Any]:
        """The record as JSON."""
        try:
            values: dict[str, Any] = json.loads(self.record.read_bytes())
            version = int(values["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refusal(f"{self.record} is not the record of a run: {error}") from None
        if version > FORMAT:
            raise too_new(self.record, version, FORMAT)
        return values

    def load(self) -> Record:
        return Record.from_json(self.read())

    @contextmanager
    def editing(self) -> Iterator[Record]:
        """Change the record, while no other thread or process can."""
        self.private.mkdir(exist_ok=True)
        with _threads, locked(self.private / "record.lock", patience=60):
            record = self.load()
            yield record
            write_json(self.record, record.as_json())

    def update(self, **fields: Any) -> None:
        with self.editing() as record:
            vars(record).update(fields)

    def end(self, state: State, **fields: Any) -> None:
        """Record how the run ended, unless that is known: the first error causes the others."""
        (self.private / "reserve").unlink(missing_ok=True)
        with self.editing() as record:
            if record.is_active:
                cancelled = state == "stopped" and record.cancel_requested
                vars(record).update(fields, state="cancelled" if cancelled else state, ended=now())

    @contextmanager
    def training(self) -> Iterator[bool]:
        """Keep every other process from training here. Gives False where locks do not exist."""
        with ExitStack() as stack:
            try:
                exclusive = stack.enter_context(locked(self.private / "training.lock", patience=30))
            except TimeoutError:
                raise Refusal(
                    f"another process is training in {self.path}.\n"
                    f"Stop it first: python -m launcher cancel {self.path}"
                ) from None
            # Room to record an error on a full disk. Random, since file systems compress zeros.
            with suppress(OSError):
                (self.private / "reserve").write_bytes(os.urandom(_RESERVE_BYTES))
            yield exclusive
