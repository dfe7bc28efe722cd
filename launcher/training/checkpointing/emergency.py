"""Checkpoint the last completed step when a rank fails in the middle of the next one.

The other ranks are then stuck in a collective, or about to be. But none can have changed its
weights, since that takes the gradient of every rank. So a thread of each rank writes its part of
the checkpoint while the main thread waits, and these threads talk through the rendezvous store.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.base.errors import Failure, Refusal, labelled
from launcher.base.memory import is_out_of_memory
from launcher.base.secrets import redact
from launcher.distributed.store_world import StoreWorld
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.recovery import Recovery
from launcher.training.runner import ModelRunner

_POLL_SECONDS = 0.25


class EmergencyCheckpoint:
    """Surrounds `Trainer.fit`. It can save only while `Recovery` is armed."""

    def __init__(self, runner: ModelRunner, recovery: Recovery, checkpointer: Checkpointer) -> None:
        self._runner, self._recovery, self._checkpointer = runner, recovery, checkpointer
        self._has_tried = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Start a save if the block raises, and join one that another rank starts."""
        done = threading.Event()
        if has_peers := self._runner.world.size > 1:
            threading.Thread(target=self._listen, args=(done,), daemon=True).start()
        try:
            yield
        except (Exception, SystemExit) as error:
            if has_peers and not isinstance(error, Refusal | Failure):
                # Print it now, since this rank is killed if another one has died.
                print(redact(traceback.format_exc()), file=sys.stderr)
            if is_out_of_memory(error):  # its frames hold the activations, and a save needs room
                traceback.clear_frames(error.__traceback__)
            self.save_with_peers()
            raise
        finally:
            done.set()

    def _listen(self, done: threading.Event) -> None:
        recovery, earlier = self._recovery, None
        while not done.wait(_POLL_SECONDS):
            # All ranks poll the same server, so they do so only in a step that is slow.
            is_slow, earlier = recovery.is_armed and recovery.step == earlier, recovery.step
            if is_slow and self._peers().has_begun() and self.save_with_peers():
                return

    def _peers(self) -> StoreWorld:
        """Each step has its own keys in the store. A rank that is still in the step before the
        failed one has all that it needs to finish that, and must do so before it joins.
        """
        return StoreWorld(self._runner.world, f"emergency/{self._recovery.step}")

    def save_with_peers(self) -> bool:
        """Save with the other ranks, if that is possible and of use. False unless it is armed."""
        runner = self._runner
        with self._recovery.claim() as point:
            is_of_use = self._checkpointer.has_unsaved_steps() and not self._has_tried
            # Ranks that drift apart would have to be averaged, which takes a collective.
            if point is None or not is_of_use or runner.strategy.capabilities.lets_ranks_drift:
                return point is not None
            peers, self._has_tried = self._peers(), True
            try:
                # A loss that writes to the weights may have done so in the unfinished step.
                if not any(peers.gather(runner.inspector.has_seen_writes)):
                    with point.stream:
                        point.restore_recipe()
                        if (buffers := point.buffers) is None:
                            buffers = runner.buffers.snapshot()
                        self._checkpointer.save_in_step(peers, buffers)
                    peers.gather(None)  # the first rank to exit ends the others
            except Exception:  # the error that is worth reporting is the one that led here
                print(labelled("the finished steps could not be saved", traceback.format_exc()))
            return True
