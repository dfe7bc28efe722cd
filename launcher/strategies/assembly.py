"""Build a plan's hardware, precision and strategy: in the command as a check, then on each rank."""

from dataclasses import replace

from launcher.hardware import Hardware
from launcher.precision import Precision
from launcher.records.plan import Plan
from launcher.strategies.base import Strategy


def assemble(plan: Plan) -> tuple[Plan, Strategy]:
    """Return the plan with the plugins' additions, and the strategy, which has been checked."""
    settings = plan.settings
    hardware = settings.hardware.build(Hardware)
    precision = settings.precision.build(Precision)
    strategy = settings.strategy.build(Strategy, hardware=hardware, precision=precision)
    plan = strategy.reconcile(plan)
    plan = replace(plan, environment={**plan.environment, **hardware.import_environment()})
    for plugin in (hardware, precision, strategy):
        plugin.check(plan)
    strategy.capabilities.check(plan, hardware, precision)
    return plan, strategy
