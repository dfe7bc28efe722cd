"""`recipe.trainer`: the arguments of Lightning's Trainer that have no key of the launcher's."""

from dataclasses import dataclass

from launcher.base.notices import notice
from launcher.lightning.limits import Limit
from launcher.values import Count, Natural


@dataclass(frozen=True)
class TrainerOptions:
    """Each means what it means to Lightning. docs/guides/lightning.md has the exceptions."""

    max_steps: Count | None = None
    min_epochs: Natural | None = None
    min_steps: Natural | None = None
    accumulate_grad_batches: Count = 1
    limit_train_batches: Limit = None
    limit_val_batches: Limit = None
    limit_test_batches: Limit = None
    limit_predict_batches: Limit = None
    overfit_batches: Limit = None
    check_val_every_n_epoch: Count | None = 1
    val_check_interval: Limit = None
    detect_anomaly: bool = False

    def limit(self, stage: str) -> Limit:
        """The limit for the loaders of "train", "val", "test" or "predict"."""
        own: Limit = getattr(self, f"limit_{stage}_batches")
        return self.overfit_batches or own if stage in ("train", "val") else own

    def evaluation_interval(self, steps_per_epoch: float) -> int | None:
        """The value of `train.eval_every`, unless that is each epoch."""
        interval, epochs = self.val_check_interval, self.check_val_every_n_epoch
        is_share = interval is None or (isinstance(interval, float) and interval <= 1)
        if is_share and interval in (None, 1) and epochs in (None, 1):
            return None
        if is_share and steps_per_epoch == float("inf"):
            notice("the training data has no length, so each epoch ends with a validation.")
            return None
        if interval is None or (is_share and interval == 1):
            return int(steps_per_epoch * (epochs or 1))
        scale = steps_per_epoch if is_share else 1 / self.accumulate_grad_batches
        steps = max(1, int(interval * scale))
        if epochs is not None and (epochs > 1 or steps_per_epoch % steps):
            notice(f"validations come every {steps} steps, which are counted on across epochs.")
        return steps
