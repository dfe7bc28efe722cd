"""Keep a run's ranks going: after a fault, end them all, find its cause, and start them again.

A local run has one supervisor for all its ranks. Under srun or torchrun each task is one, for its
own rank, and they meet on a `Board`. The supervisor of rank 0 is the leader, and decides.
"""

import time
import uuid
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Literal, TypeVar

from launcher.base.errors import Exit
from launcher.clusters import late_logging, postmortem
from launcher.clusters.board import Board
from launcher.clusters.diagnosis import Diagnosis, RankReport, diagnose
from launcher.clusters.ledger import Ledger, add_incident
from launcher.clusters.ranks import Ranks, attempt_log
from launcher.distributed.place import Place
from launcher.distributed.status import Silence
from launcher.records import incidents
from launcher.records.incidents import Action, Incident
from launcher.records.plan import Plan

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Code that yields whenever it has to wait, so that one process can supervise several runs."""

Decision = Literal["restart", "move", "stop", "end"]
_EXITS = {"move": Exit.STOPPED, "stop": Exit.STOPPED, "end": Exit.FAILED}
_FINAL = ("failed", "completed", "pruned")

_BOARD_POLL_SECONDS = 2.0  # while all is well
_TIME_TO_DUMP_STACKS = 0.5
PATIENCE_SECONDS = 60.0  # with supervisors that show no sign of life
_PATIENCE_WHEN_STOPPING = 5.0


class Allocation:
    """The nodes that a run has. Those of the base class cannot be changed."""

    def leave_out(self, nodes: list[str], history: list[Incident]) -> Action | None:
        """Arrange for the run to go on without these nodes, once its tasks have ended.

        Returns how it will, or None if it cannot.
        """
        return None

    def grow(self, history: list[Incident]) -> Action | None:
        """The same for going on with more nodes than it has now."""
        return None


class Supervisor:
    """Starts the ranks of `places` when it is created. Its owner then calls `poll` until they end.

    `is_recovering` says that they start because of the run's last incident.
    """

    def __init__(
        self,
        plan: Plan,
        places: list[Place],
        allocation: Allocation | None = None,
        is_recovering: bool = False,
    ) -> None:
        self.plan = plan
        self.fault_while_stopping: Diagnosis | None = None
        self._allocation = allocation or Allocation()
        self._is_leader, self._is_alone = places[0].rank == 0, len(places) == places[0].size
        self._ledger = Ledger(plan.run, is_recovering) if self._is_leader else None
        self._is_stopping = False
        self._start(places)
        self._supervision = self._supervise()

    def poll(self) -> Exit | None:
        """How the run has ended, once it has."""
        try:
            next(self._supervision)
        except StopIteration as stop:
            return Exit(stop.value)
        return None

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self._ranks.ask_to_stop()

    def kill(self) -> None:
        self._ranks.kill()

    def _start(self, places: list[Place]) -> None:
        self.places, self._board = places, Board(self.plan.run, places[0].attempt)
        if not self._is_alone:
            self._board.prepare()
        self._ranks = Ranks(self.plan, places)
        if self._is_stopping:
            self._ranks.ask_to_stop()

    def _supervise(self) -> Waiting[Exit]:
        status = yield from self._run_attempts()
        if self._is_leader:
            yield from late_logging.tell_loggers(self.plan)
        elif status == Exit.FAILED:  # srun and torchrun then end the leader too
            yield from late_logging.wait_for_leader(self.plan.run)
        return status

    def _run_attempts(self) -> Waiting[Exit]:
        while (yield from self._watch()):
            yield from self._wind_down()
            self._account(at_once=True)
            if (decision := (yield from self._agree())) != "restart":
                return self._exit_after(decision)
            attempt = uuid.uuid5(uuid.NAMESPACE_OID, self.places[0].attempt).hex  # alike on all
            self._start([replace(each, attempt=attempt, is_restart=True) for each in self.places])
        self._account(at_once=True)
        if self._is_leader:  # rank 0 records the end before it exits, unless the recipe exits
            self.plan.run.end("failed", error="the ranks exited before the run was over.")
        return Exit(max(each or 0 for each in self._ranks.exits))

    def _watch(self) -> Waiting[bool]:
        """Wait until the ranks have ended. Returns whether there has been a fault, on any node."""
        looked_at = time.monotonic()
        while not self._ranks.poll():
            if None not in self._ranks.exits:
                return False
            if not self._is_alone and time.monotonic() > looked_at + _BOARD_POLL_SECONDS:
                looked_at = time.monotonic()
                if self._board.is_raised():
                    break
            self._account()
            yield
        return True

    def _wind_down(self) -> Waiting[None]:
        """End the other ranks. Those that can save the finished steps alone get the time to."""
        ranks = self._ranks
        if not self._is_alone:
            self._board.touch()
        ranks.announce_loss()
        record = self.plan.run.load()
        kinds = {each.fault.kind for each in ranks.reports() if each.fault}
        has_plain_cause = kinds & {"killed", "micro-batch"} or not record.is_active
        if ("hang" in kinds or not has_plain_cause) and ranks.dump_stacks():
            deadline = time.monotonic() + _TIME_TO_DUMP_STACKS
            while time.monotonic() < deadline:
                yield
        touched_at = time.monotonic()
        while True:
            ranks.poll()
            ranks.kill(spare_savers=record.is_active)
            if None not in ranks.exits:
                return
            if not self._is_alone and time.monotonic() > touched_at + 1:
                touched_at = time.monotonic()
                self._board.touch()
            yield

    def _agree(self) -> Waiting[str]:
        reports, board, size = self._ranks.reports(), self._board, self.places[0].size
        self._is_stopping |= any(each.is_stopping for each in reports)
        if self._is_alone:
            return self._decide(reports)
        board.post(reports)
        if self._is_leader:
            yield from self._wait_for(lambda: len(board.reports()) == size, patience=1)
            board.decide(decision := self._decide(board.reports() or reports))
            return decision
        yield from self._wait_for(lambda: board.decision() is not None, patience=2)
        return board.decision() or ("stop" if self._is_stopping else "end")

    def _wait_for(self, is_done: Callable[[], bool], patience: int) -> Waiting[None]:
        """Wait while the run is active and the board changes, and so many periods longer."""
        silence, began = Silence(), time.monotonic()
        while not is_done() and self.plan.run.load().state not in _FINAL:
            period = _PATIENCE_WHEN_STOPPING if self._is_stopping else PATIENCE_SECONDS
            if silence.poll(self._board.activity()) > patience * period:
                return
            # A thousand tasks list the same folder, so they do so ever more rarely.
            resume_at = time.monotonic() + min(1.0, (time.monotonic() - began) / 4)
            yield
            while time.monotonic() < resume_at:
                yield

    def _decide(self, reports: list[RankReport]) -> Decision:
        run, record = self.plan.run, self.plan.run.load()
        size = self.places[0].size
        nodes = record.nodes if len(record.nodes) * self.plan.devices == size else []
        diagnosis = diagnose(reports, size, nodes)
        if not record.is_active:
            return "end"
        if diagnosis.fault.kind == "error":
            return self._fail(diagnosis)
        if self._is_stopping or any(each.is_stopping for each in reports):
            self.fault_while_stopping = diagnosis
            run.end("stopped", reason=f"as it stopped, {diagnosis.summary}")
            return "stop"
        if diagnosis.fault.kind == "micro-batch":
            return self._restart(is_recovering=False)
        try:
            return self._decide_on_incident(diagnosis)
        except OSError:  # a disk that takes no record would take no checkpoint
            return self._fail(diagnosis)

    def _decide_on_incident(self, diagnosis: Diagnosis) -> Decision:
        with self.plan.run.editing() as record:
            incident, history = add_incident(self.plan.run, record, diagnosis), record.incidents
            move = self._move(diagnosis, history) if self.plan.max_restarts else None
            obstacle = None if move else why_not_restart(self.plan, history)
            if not obstacle:
                incident["action"], record.step = move or "restart", incident["saved_step"]
            if move:
                record.state, record.reason = "queued", diagnosis.summary
            elif not obstacle:
                record.restarts += 1
        if obstacle:
            return self._fail(diagnosis, obstacle)
        return "move" if move else self._restart(is_recovering=True)

    def _move(self, diagnosis: Diagnosis, history: list[Incident]) -> Action | None:
        """Get other nodes, where those that the run has would fail again."""
        kind = diagnosis.fault.kind
        lacks_memory = kind == "memory" or (kind == "killed" and incidents.has_returned(history))
        if lacks_memory and (action := self._allocation.grow(history)):
            return action
        if incidents.is_on_bad_node(history):
            return self._allocation.leave_out(diagnosis.nodes, history)
        return None

    def _restart(self, is_recovering: bool) -> Decision:
        assert self._ledger
        self._ledger.begin_attempt(is_recovering)
        return "restart"

    def _fail(self, diagnosis: Diagnosis, obstacle: str = "") -> Decision:
        fault, culprit = diagnosis.fault, diagnosis.culprit
        rank = culprit.rank if culprit else next((r.rank for r in diagnosis.reports if r.fault), 0)
        error = f"{fault.message}\n{obstacle}".strip()
        trace = fault.traceback and f"{fault.traceback}{obstacle}"
        stacks = None
        if fault.kind in ("error", "crashed", "hang"):
            ranks = dict.fromkeys([rank, *range(self.places[0].size)])
            stacks = postmortem.stacks({each: attempt_log(self.plan.run, each) for each in ranks})
        self.plan.run.end("failed", error=error, traceback=trace, failed_rank=rank, stacks=stacks)
        return "end"

    def _exit_after(self, decision: str) -> Exit:
        record = self.plan.run.load()
        if record.refused:
            return Exit.REFUSED
        if decision == "end" and (record.is_finished or record.state in ("stopped", "cancelled")):
            return Exit.OK if record.is_finished else Exit.STOPPED
        return _EXITS[decision]

    def _account(self, *, at_once: bool = False) -> None:
        if self._ledger:
            self._ledger.update(self._ranks.first, at_once=at_once)


def why_not_restart(plan: Plan, history: list[Incident], *, has_moved: bool = False) -> str | None:
    """Why the last incident ends the run, or None if it may restart."""
    last = history[-1]
    if not plan.max_restarts:
        return "With cluster.max_restarts=0, the run is not restarted."
    if last["kind"] in ("memory", "node") and not has_moved:
        return "The run cannot get other nodes, so it is not restarted."
    if incidents.has_returned(history) and not has_moved:
        return f"That has happened twice at step {last['step']}, so the run is not restarted again."
    if incidents.fruitless(history, "restart") >= plan.max_restarts:
        return f"The last cluster.max_restarts={plan.max_restarts} restarts brought no new step."
    return None
