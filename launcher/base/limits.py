"""Sizes past which input is refused. Each is far above real use."""

SWEEP_JOBS = 10_000
CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32
CONFIG_VALUES = 50_000  # with YAML aliases expanded
LINE_CHARACTERS = 16 << 20
SNAPSHOT_FILE_BYTES = 1 << 20  # for files that are not Python source
SNAPSHOT_BYTES = 256 << 20
