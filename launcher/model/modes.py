"""Save and restore each module's training or evaluation mode.

Modes are always set through `train()`, since a module may override it to do more.
"""

from torch import nn

from launcher.base.errors import some
from launcher.base.notices import notice

Modes = dict[nn.Module, bool]


def modes_of(model: nn.Module) -> Modes:
    return {module: module.training for module in model.modules()}


def start_training(model: nn.Module) -> None:
    """Put a new model in training mode, except the submodules that the recipe put in eval mode.

    If the root itself is in eval mode, it came that way from `from_pretrained`, and all of it
    trains.
    """
    built = modes_of(model) if model.training else {}
    model.train()
    after = modes_of(model)
    _set_modes({module: on and built.get(module, True) for module, on in after.items()})

    left_off: list[str] = []
    for name, module in model.named_modules():
        is_new = not any(name.startswith(f"{outer}.") for outer in left_off)
        is_trained = any(parameter.requires_grad for parameter in module.parameters())
        if after[module] and not module.training and is_new and is_trained:
            left_off.append(name)
    if left_off:
        notice(
            f"the recipe's model has trainable modules in evaluation mode: {some(left_off)}. Their "
            "dropout is off and their running statistics stay. A pretrained part arrives that way; "
            "if it is not meant, call .train() on it in model()."
        )


def return_to(model: nn.Module, modes: Modes) -> None:
    """Restore the modes that `modes_of` recorded, as after an evaluation."""
    model.train(modes[model])
    _set_modes(modes)


def _set_modes(modes: Modes) -> None:
    for module, training in modes.items():  # parents come first, as they also set their children
        if module.training != training:
            module.train(training)
