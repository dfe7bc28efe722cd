"""`strategy=hpu_parallel`: data parallelism on Intel Gaudi."""

from launcher.base.errors import Unsupported
from launcher.hardware import HPU
from launcher.records.plan import Plan
from launcher.strategies.ddp import DDP


class HPUParallel(DDP):
    """DDP on Intel Gaudi. The backend, the step markers and the environment are in `HPU`."""

    def check(self, plan: Plan) -> None:
        if not isinstance(self.hardware, HPU):
            raise Unsupported(
                f"{plan.choice('strategy')} runs on an Intel Gaudi, and the hardware is "
                f"{self.hardware.name}.\nUse hardware=hpu on a machine with one, or strategy=ddp."
            )
        super().check(plan)
