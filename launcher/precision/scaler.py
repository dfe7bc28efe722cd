from typing import Any

from launcher.values import Count, Positive


class LossScaler:
    """Keeps fp16 gradients in range: the scale halves on overflow, and doubles when all is well.

    It takes `hysteresis` overflows since the scale last grew to lower it. With `dynamic` off,
    the scale never changes.
    """

    def __init__(
        self,
        initial_scale: Positive = 2.0**16,
        growth_interval: Count = 2000,
        min_scale: Positive = 2.0**-10,
        hysteresis: Count = 1,
        dynamic: bool = True,
    ) -> None:
        self.scale = float(initial_scale)
        self.growth_interval = growth_interval
        self.min_scale = min_scale
        self.hysteresis = hysteresis
        self.dynamic = dynamic
        self.good_steps = 0
        self.overflows = 0

    def update(self, overflowed: bool) -> None:
        """Called once after each step."""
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
        """JSON values, for the checkpoint's manifest."""
        return {"scale": self.scale, "good_steps": self.good_steps, "overflows": self.overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.dynamic:
            self.scale = state["scale"]
            self.good_steps = state.get("good_steps", 0)
            self.overflows = state.get("overflows", 0)
