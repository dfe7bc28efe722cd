"""Build a recipe's model and hand it to a strategy. The order of these steps matters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from launcher.base.errors import Refusal
from launcher.distributed.world import World
from launcher.hardware.heap import allocating_with_mmap, release_freed_memory
from launcher.inspection.hooks import watching_hooks
from launcher.inspection.inspector import Inspector
from launcher.inspection.views import KeptViews
from launcher.model.activation_checkpointing import checkpoint_activations
from launcher.model.batch_norm import prepare_batch_norms
from launcher.model.blocks import inner_first
from launcher.model.buffers import Buffers
from launcher.model.building import aliases_of, build_model, slots_of, undo_channels_last
from launcher.model.dropout import turn_dropout_off
from launcher.model.engine_hooks import recording_hooks
from launcher.model.modes import start_training
from launcher.model.objective import Objective
from launcher.model.weights import take_initial_values
from launcher.optim.assignment import assign, marked_hooks
from launcher.optim.builder import OptimizerBuilder
from launcher.optim.phase import Phase
from launcher.precision.promotion import Promotion
from launcher.recipe import Recipe
from launcher.records.plan import Plan
from launcher.strategies import Setup, Strategy
from launcher.strategies.full_tensors import copies_by_name
from launcher.training.frozen_models import FrozenModels
from launcher.training.parameters import ParameterLayout
from launcher.training.runner import ModelRunner

_LARGE_TENSOR = 1 << 18  # elements


def prepare_runner(
    plan: Plan, recipe: Recipe, strategy: Strategy, world: World
) -> tuple[ModelRunner, list[Phase]]:
    """The model as the strategy holds it, with its initial weights, and what is to train it."""
    settings, precision, hardware = plan.settings, strategy.precision, strategy.hardware

    # 1. Build the plain model, and put it in training mode, which may freeze or change weights.
    with precision.init_context():
        model = build_model(recipe, settings.seed)
    if not strategy.capabilities.keeps_memory_format:
        undo_channels_last(model, plan.choice("strategy"))
    start_training(model)
    if plan.trial and not plan.trial.dropout:
        turn_dropout_off(model)
    aliases, views = aliases_of(model), KeptViews(recipe, model)

    # 2. Place the frozen models, and copy the initial values before anything rounds or shards them.
    with allocating_with_mmap():
        others = FrozenModels(recipe, model, settings.seed, world, strategy.shards_frozen_models)
        initial = take_initial_values(recipe, model, settings.seed, strategy.working_dtype)
    optimizers = OptimizerBuilder(plan, assign(recipe, model, settings), strategy)
    hooks = marked_hooks(recipe, model)
    parameters = dict(model.named_parameters())
    shapes = {name: list(parameter.shape) for name, parameter in parameters.items()}
    frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
    slots = slots_of(model)

    # 3. Change the modules, so that the engine's hooks go around the changed ones.
    check_hooks = watching_hooks(plan, parameters, strategy)
    train, is_parallel = settings.train, world.data.size > 1
    may_split = is_parallel or train.may_accumulate(1)
    norms = prepare_batch_norms(model) if may_split else {}
    synchronises = is_parallel and train.sync_batch_norm and train.micro_batch_size is None
    synchronised = norms if synchronises else {}
    chains = is_parallel and train.sync_batch_norm and not synchronises
    chained = {
        name: norm for name, norm in norms.items() if chains and norm.running_mean is not None
    }
    precision.convert_module(model, strategy.working_dtype)
    blocks = inner_first(model, recipe.blocks(model))
    names = {module: name for name, module in model.named_modules()}
    layout = ParameterLayout(shapes, aliases, slots, frozen, [names[block] for block in blocks])
    precision.convert_blocks(model, blocks, world.device)
    promotion = Promotion()
    if settings.train.activation_checkpointing:
        checkpoint_activations(blocks, settings.train.activation_checkpointing, promotion.if_needed)

    # torch's fused inference path for its own transformer layers ignores autocast and hooks.
    is_plain = (
        precision.compute_dtype == torch.float32 and "weights" not in strategy.capabilities.shards
    )
    torch.backends.mha.set_fastpath_enabled(is_plain)

    # 4. Let the engine wrap the model. It may cast the buffers, which must keep their dtypes.
    buffers = Buffers(model)
    objective = Objective(model, partial(precision.forward_context, hardware.device_type))
    parameters = dict(model.named_parameters())
    with buffers.kept(strategy.place_buffer), recording_hooks(model) as engine_hooks:
        job = Setup(plan, world, objective, parameters, blocks, optimizers, optimizers.uses_proxy)
        strategy.setup(job)
    check_hooks()

    # 5. Write the initial values into the engine's shards, and compile last of all.
    frozen_blocks = {block.name: block.module for block in others.blocks}
    parts = (buffers, strategy, promotion, views, synchronised, frozen_blocks)
    inspector = Inspector(plan, recipe, model, layout.shapes, *parts)
    runner = ModelRunner(
        *(recipe, model, layout, buffers, strategy, inspector, world, settings, hooks),
        engine_hooks=engine_hooks,
        may_split=may_split,
        syncs_batch_norm=bool(synchronised),
        chained_batch_norms=chained,
        frozen=others,
    )
    with allocating_with_mmap():
        _write(runner, _trimming_heap(initial))
    views.find_left_behind(strategy)
    phases = optimizers.phases(layout.shapes)
    return runner, _compiled(runner, blocks, phases) if settings.train.compile else phases


def _write(runner: ModelRunner, values: Iterable[tuple[str, Tensor]]) -> None:
    """Give the named parameters and buffers rank 0's values. All ranks must call it."""
    shards, buffers = copies_by_name(runner.strategy), dict(runner.model.named_buffers())
    for name, value in values:
        runner.world.overwrite([value])  # the recipe may have drawn it without the seed
        if name in buffers:
            buffers[name].copy_(value)
        for shard in shards[name]:
            shard.copy_from(value)


def _trimming_heap(values: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """malloc prefers a hole in the heap to mmap, and a tensor that is freed there stays resident.

    A recipe's `prepare` can leave holes that hold many blocks of the model.
    """
    for name, value in values:
        yield name, value
        if value.numel() >= _LARGE_TENSOR:
            release_freed_memory()


def _compiled(runner: ModelRunner, blocks: Sequence[nn.Module], phases: list[Phase]) -> list[Phase]:
    strategy, watched = runner.strategy, runner.inspector.around_compiled
    backend = strategy.hardware.compile_backend
    if not strategy.compiles_blocks:
        return [
            replace(p, compiled=watched(torch.compile(p.loss, backend=backend), runner.model))
            for p in phases
        ]
    if not blocks:
        raise Refusal(
            "train.compile=true compiles block by block under this strategy, and no block was "
            "found.\nKeep the layers in an nn.ModuleList, or name them in blocks()."
        )
    for block in blocks:
        block.forward = watched(torch.compile(block.forward, backend=backend), block)
    return phases
