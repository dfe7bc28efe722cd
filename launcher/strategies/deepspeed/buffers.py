"""Size DeepSpeed's buckets and prefetching to the model, and give `estimate` their memory."""

import math
from typing import Any

from launcher.strategies.footprint import Footprint, ModelSizes

_MIN_BUCKET, _MAX_BUCKET = 1 << 22, 5 * 10**7  # in elements
_MAX_PERSISTENCE_THRESHOLD = 10**5


def fitted(zero: dict[str, Any], sizes: ModelSizes) -> dict[str, Any]:
    """A `zero_optimization` block with sizes that suit the model, where the user gave none."""
    # Hugging Face derives these from the square of the hidden size; a typical matrix is as large.
    matrices = sorted(sizes.matrices) or sizes.parameters
    square = matrices[len(matrices) // 2]
    automatic = {
        "reduce_bucket_size": square,
        "stage3_prefetch_bucket_size": int(0.9 * square),
        "stage3_param_persistence_threshold": 10 * math.isqrt(square),
    }
    least = _MIN_BUCKET if zero["stage"] < 3 else 0  # stage 3 goes block by block, like FSDP
    defaults = {
        "reduce_bucket_size": min(max(least, sizes.largest_unit), _MAX_BUCKET),
        # Under its defaults, stage 3 keeps any model of up to 1e9 parameters gathered between the
        # forward and the backward pass, and never releases the matrices of a narrow one.
        "stage3_max_live_parameters": sizes.largest_unit,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": min(
            _MAX_PERSISTENCE_THRESHOLD, 10 * math.isqrt(max(sizes.parameters))
        ),
    }
    zero = defaults | zero | {key: n for key, n in automatic.items() if zero.get(key) == "auto"}
    # The engine allocates the bucket whole, however few gradients there are to fill it.
    return zero | {"reduce_bucket_size": min(zero["reduce_bucket_size"], sum(sizes.trainable))}


def footprint(
    zero: dict[str, Any], sizes: ModelSizes, ranks: int, itemsize: int, accumulates: bool
) -> Footprint:
    """A rank's buffers at stages 1 to 3. `itemsize` is the bytes of one working weight."""
    zero, count = fitted(zero, sizes), sum(sizes.trainable)
    share, bucket = count / ranks, zero["reduce_bucket_size"] * itemsize
    message = max(bucket, max(sizes.trainable) * itemsize)  # a larger gradient is sent alone
    gradient_itemsize = 4 if accumulates and zero["stage"] > 1 else itemsize
    # For the step, a rank's part of the gradient is copied into one tensor, and that into fp32.
    copies = share * (4 if gradient_itemsize == 4 else gradient_itemsize + 4)
    if zero["stage"] == 1:
        whole = count * itemsize
        sending = min(message, whole - bucket)  # gradients are freed as they enter the bucket
        stepping = max(bucket + sending, share * itemsize + copies - whole)
        return Footprint(whole, accumulates, bucket, bucket, stepping)
    if zero["stage"] == 2:  # which fills one bucket while it sends a copy of another
        sending = message + share * itemsize * accumulates
        return Footprint(
            share * gradient_itemsize, accumulates, 2 * bucket, 2 * bucket + sending, copies
        )
    live = min(zero["stage3_max_live_parameters"], sum(sizes.parameters))
    gathered = bucket + (live + max(sizes.parameters)) * itemsize
    sending = message + max(sizes.trainable) * itemsize
    return Footprint(share * gradient_itemsize, True, gathered, gathered + sending, bucket + copies)
