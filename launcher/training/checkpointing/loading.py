"""Give a model the weights and the buffers of a checkpoint, or of a plain file."""

from collections.abc import Collection
from contextlib import suppress

from launcher.base.errors import Refusal, some, suggest
from launcher.base.notices import notice
from launcher.checkpoints.reader import Reader
from launcher.model.buffers import register
from launcher.training.runner import ModelRunner


def load_weights(
    runner: ModelRunner,
    reader: Reader,
    *,
    to_train_on: bool = False,
    strict: bool = True,
    prefixes: tuple[str | None, str | None] = (None, None),
) -> None:
    """Unless it is `strict`, what does not fit is listed, and keeps its initial values.

    With `prefixes`, the file's part under the first goes to the model's part under the second.
    """
    layout, strategy = runner.layout, runner.strategy
    stripped, added = (f"{each.rstrip('.')}." if each else "" for each in prefixes)
    saved = reader.state_keys(to_train_on=to_train_on)
    own = _under(stripped, saved, f"checkpoint.strip_prefix: {reader.folder}")
    keys = {added + name.removeprefix(stripped): saved[name] for name in own}
    late = set(reader.manifest.get("late_buffers", []))
    for name in (name for name, key in keys.items() if key.partition("/")[2] in late):
        with suppress(AttributeError):  # a module that the model lacks is reported below
            register(runner.model, name, strategy.place_buffer(reader.read(keys[name])))
    runner.buffers.adopt(runner.world, source=0)
    buffers = runner.buffers.persistent()
    shapes = {**layout.shapes, **{name: list(buffer.shape) for name, buffer in buffers.items()}}
    for alias, name in layout.aliases.items():  # a file may have a tied weight under any name
        if alias in keys:
            keys.setdefault(name, keys[alias])

    known = {*shapes, *layout.aliases}
    wanted = _under(added, shapes, "checkpoint.add_prefix: the model")
    faults = {name: f"it lacks {name}" for name in wanted if name not in keys}
    faults |= {n: f"the model lacks {n}" for n in keys if n not in known}
    faults |= {
        name: f"{name} has shape {reader.shape(keys[name])} there and {shape} here"
        for name, shape in shapes.items()
        if name in keys and reader.shape(keys[name]) != shape
    }
    fitting = (shapes.keys() & keys.keys()) - faults.keys()
    if faults and (strict or not fitting):
        other_way = ""
        if runner.settings.checkpoint.init_from and not to_train_on:
            other_way = (
                ", or checkpoint.strict=false to take what fits"
                if fitting
                else f", or checkpoint.strip_prefix and add_prefix: it has {some(saved, 2)}"
            )
        raise Refusal(
            f"{reader.folder} does not fit the recipe's model: {some(faults.values(), 3)}.\n"
            f"Use the recipe settings that it was trained with{other_way}."
        )
    if len(wanted) < len(shapes) and not faults:
        notice(f"checkpoint.init_from gives {len(fitting)} of the model's {len(shapes)} tensors.")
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


def _under(prefix: str, names: Collection[str], owner: str) -> list[str]:
    found = [name for name in names if name.startswith(prefix)]
    if prefix and not found:
        tops = dict.fromkeys(name.partition(".")[0] for name in names)
        raise Refusal(f"{owner} has no name that begins with {prefix}\n{suggest(prefix, tops)}")
    return found
