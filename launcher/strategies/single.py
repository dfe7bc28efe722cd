"""`strategy=single`: plain PyTorch on one device."""

from launcher.base.errors import Unsupported
from launcher.records.plan import Plan
from launcher.strategies.base import Strategy
from launcher.strategies.capabilities import Capabilities


class SingleDevice(Strategy):
    """One rank, with no process group and no wrapper."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(keeps_memory_format=True)

    def check(self, plan: Plan) -> None:
        if plan.world_size > 1:
            raise Unsupported(
                f"{plan.choice('strategy')} runs one rank, but hardware.devices={plan.devices} and "
                f"hardware.nodes={plan.nodes} make {plan.world_size}.\nUse strategy=ddp."
            )
