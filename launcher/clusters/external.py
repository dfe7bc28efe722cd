"""Run as one of the tasks that the user's own srun or torchrun has started.

Every task has the same command line. Rank 0 plans the run and tells the others its folder.
"""

import json
import os
import shutil
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from launcher.base import signals
from launcher.base.errors import Exit, Refusal
from launcher.base.files import wait_for, write_json
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.local import supervise
from launcher.clusters.supervisor import Supervisor
from launcher.distributed.place import Place
from launcher.records.plan import Plan
from launcher.records.stored import load_plan
from launcher.reports.display import Display

_TIMEOUT_SECONDS = 900
_LAST_NUMBERED_STEP = 0xFFFFFFF0  # above it are the batch script and salloc's shell


@dataclass
class ExternalLaunch:
    """The srun or torchrun that started this process, and this process's rank under it."""

    name: str
    rank: int
    size: int
    local_rank: int
    nodes: int
    _has_sent: bool = False

    def place(self, attempt: str) -> Place:
        return Place(attempt, self.rank, self.size, self.local_rank, self.size // self.nodes)

    def broadcast(self, message: dict[str, Any]) -> None:
        """On rank 0: send the one message that the others wait for, and wait until they have it."""
        if self._has_sent or self.size == 1:
            return
        self._has_sent = True
        if self.name == "torchrun":
            store, key = _agent_store()
            store.set(key, json.dumps(message))
            store.wait([f"{key}/{rank}" for rank in range(1, self.size)])
            return
        folder = _rendezvous_folder()
        folder.mkdir(exist_ok=True)
        try:
            write_json(folder / "message", message)
            for rank in range(1, self.size):
                wait_for(folder / f"read-by-{rank}", _TIMEOUT_SECONDS)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _receive(self) -> Any:
        if self.name == "torchrun":
            store, key = _agent_store()
            text = store.get(key)
            store.set(f"{key}/{self.rank}", "")
        else:
            _rendezvous_folder().mkdir(exist_ok=True)
            text = wait_for(_rendezvous_folder() / "message", _TIMEOUT_SECONDS)
            (_rendezvous_folder() / f"read-by-{self.rank}").touch()
        return json.loads(text)

    def follow(self) -> Exit:
        """On the other ranks: wait for rank 0's plan, and run it. Only rank 0 prints."""
        message = self._receive()
        if "folder" not in message:
            return Exit.OK  # any other status would have rank 0 killed before it has said why
        received = signals.install_handlers()
        plan, place = load_plan(Path(message["folder"])), self.place(message["attempt"])
        status = wait_forwarding_signals(Supervisor(plan, [place]), received)
        return Exit.OK if status == Exit.STOPPED else status


def wait_forwarding_signals(supervisor: Supervisor, received: list[int]) -> Exit:
    """Wait for the ranks to end, and ask them to stop once a stop signal has been `received`."""
    while (status := supervisor.poll()) is None:
        if received:
            supervisor.ask_to_stop()
        time.sleep(0.1)
    return status


@cache
def find_external_launch() -> ExternalLaunch | None:
    """The srun or torchrun that started this process, going by the environment, or None."""
    get = os.environ.get
    if get("TORCHELASTIC_RUN_ID") is not None:
        rank, size, local_rank, local_size = (
            int(os.environ[name])
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        return ExternalLaunch("torchrun", rank, size, local_rank, size // local_size)
    is_task = get("SLURM_STEP_NUM_TASKS") and int(get("SLURM_STEP_ID", 0)) < _LAST_NUMBERED_STEP
    if is_task and not get("SLURM_PTY_PORT"):  # `srun --pty bash` is a shell, not a rank
        names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES")
        rank, size, local_rank, nodes = (int(os.environ[f"SLURM_{name}"]) for name in names)
        return ExternalLaunch("srun", rank, size, local_rank, nodes)
    return None


def _rendezvous_folder() -> Path:
    parts = (
        os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")
    )
    return Path(f".launcher-{'.'.join(parts)}").absolute()


@cache
def _agent_store() -> tuple[Any, str]:
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=_TIMEOUT_SECONDS)))
    return store, f"launcher/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


class External(Cluster):
    """Trains in the tasks of an `ExternalLaunch`, in place of the cluster that was chosen."""

    def __init__(self, launcher: ExternalLaunch, chosen: Cluster) -> None:
        self.launcher = launcher
        self.chosen = chosen

    def check(self, plan: Plan) -> None:
        launcher = self.launcher
        if not self.chosen.runs_here:
            raise Refusal(
                f"{plan.choice('cluster')} would submit a new job from inside {launcher.name}.\n"
                f"Use cluster=local to train in these tasks, or leave {launcher.name} out."
            )
        if (launcher.size, launcher.nodes) != (plan.world_size, plan.nodes):
            raise Refusal(
                f"{launcher.name} started {launcher.size} task(s) on {launcher.nodes} node(s), but "
                f"hardware.nodes={plan.nodes} and hardware.devices={plan.devices} make "
                f"{plan.world_size}.\nUse hardware.nodes={launcher.nodes} hardware.devices="
                f"{launcher.size // launcher.nodes}, or change what {launcher.name} asks for."
            )

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        (plan,) = plans
        attempt = uuid.uuid4().hex
        plan.run.update(job_id=os.environ.get("SLURM_JOB_ID"))
        self.launcher.broadcast({"folder": plan.folder, "attempt": attempt})
        place = self.launcher.place(attempt)
        supervise(plans, lambda plan, _: Supervisor(plan, [place]), 1, display, events)
