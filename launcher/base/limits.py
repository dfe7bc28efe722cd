"""Limits on the size of input, beyond which it is refused. Each is far above real use."""

from typing import Any

from launcher.base.errors import Refusal

SWEEP_JOBS = 10_000
CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32
CONFIG_VALUES = 50_000  # with YAML aliases expanded
CONFIG_INTERPOLATIONS = 5_000  # resolved for one config, nested ones included
LINE_CHARACTERS = 16 << 20
SNAPSHOT_FILE_BYTES = 1 << 20  # for files that are not Python source
SNAPSHOT_BYTES = 256 << 20
KEPT_CODE_BYTES = 16 << 20  # past which a local run keeps only the code that it has imported


def check_size(source: object, value: Any) -> None:
    """Refuse a config that is nested too deeply or, through YAML aliases, far too large."""
    pending = [(value, 0)]
    for _ in range(CONFIG_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > CONFIG_DEPTH:
            raise too_deep(source)
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            pending.extend((item, depth + 1) for item in items)
    raise Refusal(f"{source} is over the limit of {CONFIG_VALUES:,} values in a config.")


def too_deep(source: object) -> Refusal:
    return Refusal(f"{source} is nested deeper than the limit of {CONFIG_DEPTH} levels.")
