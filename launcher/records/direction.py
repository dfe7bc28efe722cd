"""Infer `train.monitor_mode`, min or max, from the name of the monitored metric."""

import re
from typing import Literal

from launcher.base.errors import Refusal

_LOWER_IS_BETTER = {
    *("loss", "error", "err", "perplexity", "ppl", "nll", "bpc", "bpb"),
    *("mse", "mae", "rmse", "wer", "cer", "fid", "distance"),
}
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "miou", "dice"),
    *("bleu", "rouge", "psnr", "ssim", "r2", "reward"),
}


def direction_of(metric: str) -> Literal["min", "max"]:
    """Refuse a name that has no usual direction, since a guess could keep the worst weights."""
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric).lower())
    is_lower, is_higher = (
        not own.isdisjoint(words) for own in (_LOWER_IS_BETTER, _HIGHER_IS_BETTER)
    )
    if words[-1] == "loss" or (is_lower and not is_higher):
        return "min"
    if is_higher and not is_lower:
        return "max"
    raise Refusal(
        f"the name of train.monitor={metric} does not say which values are better.\n"
        "Add train.monitor_mode=max or train.monitor_mode=min."
    )
