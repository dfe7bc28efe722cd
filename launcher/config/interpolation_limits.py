"""Bound the expansion of interpolations, which can grow exponentially with their nesting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf

from launcher.base import limits
from launcher.base.errors import Refusal
from launcher.config.hydra_internals import watching_interpolations


class _OverLimit(BaseException):
    """Not an `Exception`, which OmegaConf would wrap or take for a missing value."""


@contextmanager
def limiting_interpolations() -> Iterator[None]:
    """Refuse the config once the interpolations resolved in the block exceed a limit."""
    count = size = values = 0

    def count_result(value: Any) -> None:
        nonlocal count, size, values
        count += 1
        text = str(value) if isinstance(value, str) or OmegaConf.is_config(value) else ""
        size += len(text)
        values += text.count(",") if OmegaConf.is_config(value) else 0
        if values > limits.CONFIG_VALUES:
            raise _OverLimit(f"{limits.CONFIG_VALUES:,} values")
        if count > limits.CONFIG_INTERPOLATIONS:
            raise _OverLimit(f"{limits.CONFIG_INTERPOLATIONS:,} interpolations")
        if size > limits.CONFIG_BYTES:
            raise _OverLimit(f"{limits.CONFIG_BYTES >> 20} MiB")

    try:
        with watching_interpolations(count_result):
            yield
    except _OverLimit as limit:
        raise Refusal(
            f"the config's ${{...}} expand to more than the limit of {limit}.\n"
            "Look for values that each refer to the one before several times."
        ) from None
