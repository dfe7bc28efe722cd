"""Refuse a LightningModule that relies on an unsupported hook, and suggest an alternative."""

import inspect
from collections.abc import Collection

from launcher.base.errors import Refusal, Unsupported
from launcher.lightning.internals import package_of

_EDGES = ("start", "end")
_SUPPORTED_HOOKS = {
    *(f"on_{stage}_{edge}" for stage in ("fit", "train", "validation") for edge in _EDGES),
    *(
        f"on_{stage}_{unit}_{edge}"
        for stage in ("train", "validation")
        for unit in ("epoch", "batch")
        for edge in _EDGES
    ),
    *("on_before_batch_transfer", "on_after_batch_transfer"),
}
_OTHER_STAGES = ("on_test_", "on_predict_")  # which `Trainer.fit` does not call either
_GRADIENT_ADVICE = (
    "The launcher runs the backward pass. It logs grad_norm, and Tensor.register_hook can change "
    "a gradient"
)
_STATE_ADVICE = "Keep that state in a buffer, which every checkpoint holds"
_ALTERNATIVES = {
    **dict.fromkeys(("backward", "on_before_backward", "on_after_backward"), _GRADIENT_ADVICE),
    **dict.fromkeys(("on_before_optimizer_step", "optimizer_zero_grad"), _GRADIENT_ADVICE),
    **dict.fromkeys(("on_save_checkpoint", "on_load_checkpoint"), _STATE_ADVICE),
    **dict.fromkeys(("training_epoch_end", "training_step_end"), "Use on_train_epoch_end()"),
    **dict.fromkeys(
        ("validation_epoch_end", "validation_step_end"), "Use on_validation_epoch_end()"
    ),
    "on_before_zero_grad": "Use on_train_batch_end()",
    "optimizer_step": "Use a scheduler for a warm-up, and on_train_batch_end() for what follows",
    "configure_gradient_clipping": "Use train.clip_norm or train.clip_value",
    "configure_sharded_model": "Use configure_model()",
    "transfer_batch_to_device": "Give the batch a to(device) method",
    "on_validation_model_eval": "Set the modes in on_validation_start()",
}
_PHASES_ADVICE = (
    "Write a launcher.Recipe with a @phase for each optimizer: see docs/guides/multiple-losses.md."
)


def overrides(kind: type, name: str) -> bool:
    """Whether a LightningModule or a LightningDataModule has its own version of a method."""
    found = package_of(kind, "LightningModule") or package_of(kind, "LightningDataModule")
    assert found
    return getattr(kind, name, None) is not getattr(found[1], name, None)


def check_hooks(key: str, kind: type, base: str, ignored: Collection[str]) -> None:
    """Refuse a class that relies on a hook which would not be called."""
    if not (found := package_of(kind, base)):
        raise Refusal(f"{key}._target_ names {kind.__name__}, which is not a {base}.")
    hooks = {name for name in dir(found[1]) if name.startswith("on_")} - _SUPPORTED_HOOKS
    for name in sorted({*hooks, *_ALTERNATIVES} - {*ignored, "on_gpu"}):
        if overrides(kind, name) and not name.startswith(_OTHER_STAGES):
            instead = f"{_ALTERNATIVES[name]}. " if name in _ALTERNATIVES else ""
            raise Unsupported(
                f"{kind.__name__} defines {name}(), which the launcher would not call.\n{instead}"
                f"If the training does not need it, add it to recipe.ignore=[{name}]."
            )


def check_training_step(kind: type) -> None:
    if not overrides(kind, "training_step"):
        raise Refusal(f"{kind.__name__} has no training_step().")
    step = inspect.unwrap(getattr(kind, "training_step"))  # noqa: B009
    if "manual_backward" in step.__code__.co_names:
        raise manual_optimization(kind)
    if "dataloader_iter" in inspect.signature(step).parameters:
        raise Unsupported(
            f"{kind.__name__}.training_step() takes dataloader_iter, and the launcher splits each "
            "batch between the ranks.\nTake batch and batch_idx."
        )


def manual_optimization(kind: type) -> Unsupported:
    return Unsupported(
        f"{kind.__name__} uses manual optimization, and the launcher runs the backward pass and "
        f"the optimizers itself.\n{_PHASES_ADVICE}"
    )


def several_optimizers(kind: type, count: int) -> Unsupported:
    return Unsupported(
        f"{kind.__name__}.configure_optimizers() gives {count} optimizers, and automatic "
        f"optimization takes one.\n{_PHASES_ADVICE}"
    )
