"""Contract point 12 in the middle of a step: save the steps before it when a rank fails there.

The other ranks are then stuck in a collective, or about to be. But none can have changed its
weights, as that takes the gradient of every rank. So a thread of each writes its part of the
checkpoint while its main thread waits, and the ranks confer through a side channel.
"""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from launcher.base.errors import Failure, Refusal, labelled
from launcher.base.memory import is_out_of_memory
from launcher.base.secrets import redact
from launcher.distributed.store_world import StoreWorld
from launcher.distributed.world import World
from launcher.model.buffers import BufferSnapshot
from launcher.training.runner import ModelRunner

_POLL_SECONDS = 0.25


class EmergencyCheckpoint:
    """Between `arm` and `disarm`, the state is that of the last finished step, and can be saved.

    `save` is given a world to confer in and the buffers to save. `has_unsaved_steps` must give
    the same on all ranks, and wait for any save that is under way.
    """

    def __init__(
        self,
        runner: ModelRunner,
        save: Callable[[World, BufferSnapshot], None],
        has_unsaved_steps: Callable[[], bool],
    ) -> None:
        self._runner = runner
        self._save = save
        self._has_unsaved_steps = has_unsaved_steps
        self._step = 0  # for which it was last armed
        self._is_armed = self._has_tried = False
        self._buffers: BufferSnapshot | None = None  # once the step has begun
        self.restore_recipe: Callable[[], None] = lambda: None  # to its state before the step
        self._aside = runner.hardware.side_context()
        self._saving = threading.Lock()

    def arm(self, step: int, buffers: BufferSnapshot | None) -> None:
        """Call this before a step's batch is loaded, and with the buffers before its first pass."""
        if buffers is None:
            self.restore_recipe = lambda: None
        else:
            self.restore_recipe = self._runner.inspector.state.snapshot()
        self._aside = self._runner.hardware.side_context()
        self._step, self._buffers, self._is_armed = step, buffers, True

    def _channel(self) -> StoreWorld:
        """Each step has its own. A rank that is still in the step before the failed one has all
        that it needs to finish that, and must do so before it takes part.
        """
        return StoreWorld(self._runner.world, f"rescue/{self._step}")

    @property
    def buffers(self) -> BufferSnapshot | None:
        """Those from before the step, for as long as it has changed no weight."""
        return self._buffers

    def disarm(self) -> None:
        """Call this before the optimizer steps. It waits for a save that has begun."""
        with self._saving:
            self._buffers, self._is_armed = None, False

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
                # Now, as this rank is ended if another one has died.
                print(redact(traceback.format_exc()), file=sys.stderr)
            if is_out_of_memory(error):  # its frames hold the activations, and a save needs room
                traceback.clear_frames(error.__traceback__)
            self.save_with_peers()
            raise
        finally:
            done.set()

    def _listen(self, done: threading.Event) -> None:
        earlier = None
        while not done.wait(_POLL_SECONDS):
            # Only a step that lasts gives reason to ask, and all ranks ask the same server.
            is_slow, earlier = self._is_armed and self._step == earlier, self._step
            if is_slow and self._channel().has_begun() and self.save_with_peers():
                return

    def save_with_peers(self) -> bool:
        """Save with the other ranks, if that is possible and of use. False unless it is armed."""
        runner = self._runner
        with self._saving:
            was_armed, buffers = self._is_armed, self._buffers
            self._buffers, self._is_armed = None, False
            # Ranks that drift apart would have to be averaged, which takes a collective.
            is_possible = was_armed and not runner.strategy.capabilities.lets_ranks_drift
            if not (self._has_unsaved_steps() and is_possible) or self._has_tried:
                return was_armed
            channel, self._has_tried = self._channel(), True
            try:
                # A loss that writes to the weights may have done so in the unfinished step.
                if not any(channel.gather(runner.inspector.has_seen_writes)):
                    with self._aside:
                        self.restore_recipe()
                        self._save(
                            channel, runner.buffers.snapshot() if buffers is None else buffers
                        )
                    channel.gather(None)  # the first rank to leave ends the others
            except Exception:  # the error that is worth reporting is the one that led here
                print(labelled("the finished steps could not be saved", traceback.format_exc()))
            return True
