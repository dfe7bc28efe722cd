"""`Mean`: a metric that a loss returns with a count of its own."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Mean(NamedTuple):
    """A mean over `count` items of this micro-batch, such as the tokens of one source.

    Return it from `loss` beside "loss". It is logged as the mean over all such items of the global
    batch, or of the held-out data, and is not trained on. With a count of 0 the value is ignored,
    even if it is NaN. The count may be a tensor on the device, which is read only to be logged.
    """

    value: "Tensor | float"
    count: "Tensor | float"  # type: ignore[assignment]
