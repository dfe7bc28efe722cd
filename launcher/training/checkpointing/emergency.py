"""Checkpoint the last completed step when a rank fails in the middle of the next one.

The other ranks are then stuck in a collective, or about to be. But none can have changed its
weights, since that takes the gradient of every rank. So a thread of each rank writes its part of
the checkpoint while the main thread waits, and these threads talk through the rendezvous store.
If a rank is gone, and each holds the whole state, one of the survivors writes all of it.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from launcher.base.errors import Failure, Refusal, labelled
from launcher.base.memory import is_out_of_memory
from launcher.base.secrets import redact
from launcher.distributed.faults import fault_kind
from launcher.distributed.status import Activity, RankStatus
from launcher.distributed.store_world import StoreWorld
from launcher.model.buffers import BufferSnapshot
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.checkpointing.live_state import LiveState
from launcher.training.recovery import Recovery, RecoveryPoint
from launcher.training.runner import ModelRunner

_POLL_SECONDS = 0.25
_JOIN_SECONDS = 600.0  # a rank that is busy with the previous step joins only after it
_JOIN_SECONDS_AFTER_FAULT = 5.0  # if one rank is enough, and another may never answer


@dataclass
class EmergencyCheckpoint:
    """Surrounds `Trainer.fit`. It can save only while `Recovery` is armed."""

    runner: ModelRunner
    recovery: Recovery
    checkpointer: Checkpointer
    live: LiveState
    status: RankStatus
    has_tried: bool = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Start a save if the block raises, and join one that another rank starts."""
        done = threading.Event()
        if has_peers := self.runner.world.size > 1:
            threading.Thread(target=self._listen, args=(done,), daemon=True).start()
        self.status.can_save_alone = self.live.is_replicated
        try:
            yield
        except (Exception, SystemExit) as error:
            if has_peers and not isinstance(error, Refusal | Failure):
                # Print it now, since this rank is killed if another one has died.
                print(redact(traceback.format_exc()), file=sys.stderr)
            if is_out_of_memory(error):  # its frames hold the activations, and a save needs room
                traceback.clear_frames(error.__traceback__)
            kind = fault_kind(error)
            was_at_rest = self.status.activity in (Activity.EVALUATING, Activity.SAVING)
            if kind == "collective" and was_at_rest and self.live.is_replicated:
                # Both have put the model back on their way out, which takes no collective here.
                self.recovery.arm_between_steps(self.status.step + 1)
            if kind != "device":  # whose memory cannot be trusted
                self.save(is_fault=kind is not None)
            raise
        finally:
            self.status.can_save_alone = False
            done.set()

    def _listen(self, done: threading.Event) -> None:
        recovery, earlier = self.recovery, None
        with suppress(RuntimeError):  # the store has ended with rank 0
            while not done.wait(_POLL_SECONDS):
                # All ranks poll the same server, so they do so only in a step that is slow.
                is_slow, earlier = recovery.is_armed and recovery.step == earlier, recovery.step
                if is_slow and self._peers().has_begun() and self.save(is_fault=False):
                    return

    def _peers(self) -> StoreWorld:
        """Each step has its own keys in the store. A rank that is still in the step before the
        failed one has all that it needs to finish that, and must do so before it joins.
        """
        name = f"emergency/{self.recovery.step}"
        return StoreWorld(self.runner.world, name, lambda: self.status.has_lost_peer)

    def save(self, *, is_fault: bool) -> bool:
        """Save, if that is possible and of use. Returns False unless `Recovery` is armed.

        `is_fault` says that this rank has met a fault, after which the run is to restart.
        """
        with self.recovery.claim() as point:
            is_of_use = self.checkpointer.has_unsaved_steps() and not self.has_tried
            # Ranks that drift apart would have to be averaged, which takes a collective.
            if point is None or not is_of_use or self.runner.strategy.capabilities.lets_ranks_drift:
                return point is not None
            self.has_tried, self.status.step_timeout = True, 0
            try:
                with point.stream:
                    self._save(point, is_fault)
            except Exception:  # the error that is worth reporting is the one that led here
                print(labelled("the finished steps could not be saved", traceback.format_exc()))
            self.status.can_save_alone = False
            return True

    def _save(self, point: RecoveryPoint, is_fault: bool) -> None:
        # A loss that writes to the weights may have done so in the unfinished step.
        has_written = self.runner.inspector.has_seen_writes
        may_go_alone = self.live.is_replicated and point.allows_saving_alone and not has_written
        peers = self._peers()
        try:
            peers.join(_JOIN_SECONDS_AFTER_FAULT if is_fault and may_go_alone else _JOIN_SECONDS)
            writers, faults = zip(*peers.gather((has_written, is_fault)), strict=True)
            if not any(writers):
                self.checkpointer.save_in_step(peers, self._rolled_back(point), any(faults))
                peers.gather(None)  # the first rank to exit ends the others
        except RuntimeError as error:
            if fault_kind(error) != "collective":
                raise
            if may_go_alone:
                buffers = self._rolled_back(point)
                if self.live.is_all_here():
                    self.checkpointer.save_alone(buffers)

    def _rolled_back(self, point: RecoveryPoint) -> BufferSnapshot:
        """Restore the recipe's state, and return the buffers that go with it."""
        point.restore_recipe()
        return self.runner.buffers.snapshot() if point.buffers is None else point.buffers
