"""The fp16 loss scale. `TrainStep` applies it, under every strategy."""

from typing import Any

from launcher.values import Count, Positive


class LossScaler:
    """Dynamic loss scaling: halves the scale on overflow, and doubles it after a run without any.

    `TrainStep` multiplies the loss by `scale`, and divides the gradients by it as it clips them.
    Every rank has its own scaler and makes the same calls, so a subclass must be deterministic.
    Choose one with `precision.scaler._target_`.
    """

    def __init__(
        self,
        initial_scale: Positive = 2.0**16,
        growth_interval: Count = 2000,
        min_scale: Positive = 2.0**-10,
        hysteresis: Count = 1,
        dynamic: bool = True,
    ) -> None:
        """The scale doubles after `growth_interval` updates in a row without an overflow.

        It takes `hysteresis` overflows since it last grew to lower it, and it stops at `min_scale`.
        With `dynamic` off, it never changes.
        """
        self.scale = float(initial_scale)
        self.growth_interval = growth_interval
        self.min_scale = min_scale
        self.hysteresis = hysteresis
        self.dynamic = dynamic
        self.good_steps = 0
        self.overflows = 0

    def update(self, overflowed: bool) -> None:
        """Set `scale` for the next update. All ranks call it after each, with the same argument.

        `overflowed` says that the gradient's norm was not finite, so the update was skipped.
        """
        if not self.dynamic:
            return
        if overflowed:
            self.good_steps = 0
            self.overflows += 1
            if self.overflows >= self.hysteresis and self.scale > self.min_scale:
                self.scale = max(self.scale / 2, self.min_scale)
            return
        self.good_steps += 1
        if self.good_steps >= self.growth_interval:
            self.good_steps = self.overflows = 0
            self.scale *= 2

    def state_dict(self) -> dict[str, Any]:
        """JSON values for a checkpoint. All ranks call it as they save, and rank 0's are kept."""
        return {"scale": self.scale, "good_steps": self.good_steps, "overflows": self.overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave. All ranks call it on a resume."""
        if self.dynamic:
            self.scale = state["scale"]
            self.good_steps = state.get("good_steps", 0)
            self.overflows = state.get("overflows", 0)
