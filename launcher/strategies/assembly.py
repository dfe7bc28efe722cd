"""Put a plan's hardware, precision and strategy together: once to check it, again on each rank."""

from launcher.hardware import Hardware
from launcher.plugins import build_plugin
from launcher.precision import Precision
from launcher.runs.plan import Plan
from launcher.strategies import Strategy


def build_strategy(plan: Plan) -> Strategy:
    hardware = build_plugin("hardware", plan.config["hardware"], Hardware)
    precision = build_plugin("precision", plan.config["precision"], Precision)
    strategy = build_plugin(
        "strategy", plan.config["strategy"], Strategy, hardware=hardware, precision=precision
    )
    for plugin in (hardware, precision, strategy):
        plugin.check(plan)
    return strategy
