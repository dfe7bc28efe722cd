"""Give a model the weights and the buffers of a checkpoint, or of a plain file."""

from contextlib import suppress

from launcher.base.errors import Refusal, some
from launcher.base.notices import notice
from launcher.checkpoints.reader import Reader
from launcher.model.buffers import register
from launcher.training.runner import ModelRunner


def load_weights(
    runner: ModelRunner, reader: Reader, *, to_train_on: bool = False, strict: bool = True
) -> None:
    """Unless it is `strict`, what does not fit is listed, and keeps its initial values."""
    layout, strategy = runner.layout, runner.strategy
    for name in reader.manifest.get("late_buffers", []):
        with suppress(AttributeError):  # a module that the model lacks is reported below
            register(runner.model, name, strategy.place_buffer(reader.read(f"buffers/{name}")))
    runner.buffers.adopt(runner.world, source=0)
    buffers = runner.buffers.persistent()
    shapes = {**layout.shapes, **{name: list(buffer.shape) for name, buffer in buffers.items()}}
    keys = reader.state_keys(to_train_on=to_train_on)
    for alias, name in layout.aliases.items():  # a file may have a tied weight under any name
        if alias in keys:
            keys.setdefault(name, keys[alias])

    known = {*shapes, *layout.aliases}
    faults = {name: f"it lacks {name}" for name in shapes if name not in keys}
    faults |= {n: f"the model lacks {n}" for n in keys if n not in known}
    faults |= {
        name: f"{name} has shape {reader.shape(keys[name])} there and {shape} here"
        for name, shape in shapes.items()
        if name in keys and reader.shape(keys[name]) != shape
    }
    fitting = shapes.keys() - faults.keys()
    if faults and (strict or not fitting):
        may_leave_out = fitting and runner.settings.checkpoint.init_from and not to_train_on
        raise Refusal(
            f"{reader.folder} does not fit the recipe's model: {some(faults.values(), 3)}.\n"
            "Use the recipe settings that it was trained with"
            + (", or checkpoint.strict=false to take what fits." if may_leave_out else ".")
        )
    if faults:
        print("left out of checkpoint.init_from:", *faults.values(), sep="\n  ")
        notice(
            f"checkpoint.init_from gives {len(fitting)} of the model's {len(shapes)} tensors: "
            f"{some(faults.values(), 6)}. The log lists all."
        )
    for shard in (*strategy.shards(), *strategy.working_shards()):
        if shard.name in fitting:
            reader.fill(shard, keys[shard.name])
    for name in fitting & buffers.keys():
        buffers[name].copy_(reader.read(keys[name]))
