"""A recipe's model, placed by a strategy: what runs forward and backward."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, Refusal, some
from launcher.base.nested import map_tensors
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import MicroBatch
from launcher.distributed.world import World
from launcher.model.blocks import checkpoint_activations, inner_first
from launcher.model.buffers import Buffers
from launcher.model.objective import Objective, named_means, observed_dtype
from launcher.model.weights import take_initial_values
from launcher.recipe import Recipe
from launcher.runs.plan import Plan
from launcher.strategies import Setup, Strategy
from launcher.training.optimizer import OptimizerFactory


class Learner:
    def __init__(self, plan: Plan, recipe: Recipe, strategy: Strategy, world: World) -> None:
        self.recipe = recipe
        self.strategy = strategy
        self.hardware = strategy.hardware
        self.world = world
        self.compute_dtype: torch.dtype | None = None  # once it has been seen
        self._settings = plan.train
        self._seed = plan.config["seed"]
        self._loss: Callable[[nn.Module, Any], Any] = recipe.loss

        precision = strategy.precision
        with precision.init_context():
            self.model = build_model(recipe, self._seed)
        self.shapes = {name: list(p.shape) for name, p in self.model.named_parameters()}
        self.aliases = _aliases(self.model)
        initial = take_initial_values(recipe, self.model, self._seed, strategy.working_dtype)
        make_optimizer = OptimizerFactory(
            recipe, self.model, plan.config["optimizer"], self.hardware.has_fused_adam, plan.notice
        )
        self.frozen = [name for name, p in self.model.named_parameters() if not p.requires_grad]
        # Dropout that the recipe has turned off stays off; a model that is all off came so from
        # `from_pretrained`, and is meant to train.
        if not self.model.training:
            self.model.train()

        precision.convert_module(self.model, strategy.working_dtype)
        blocks = inner_first(self.model, recipe.blocks(self.model))
        if self._settings.activation_checkpointing:
            checkpoint_activations(blocks)
        self.buffers = Buffers(self.model)
        put_buffers_back = self.buffers.keep()
        objective = Objective(
            self.model, partial(precision.forward_context, self.hardware.device_type)
        )
        parameters = dict(self.model.named_parameters())
        strategy.setup(Setup(plan, world, objective, parameters, blocks, make_optimizer))
        put_buffers_back(strategy.place_buffer)
        self._write(initial)
        if self._settings.compile:
            self._compile(blocks)

    def _write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        shards = defaultdict(list)
        for shard in (*self.strategy.shards(), *self.strategy.working_shards()):
            shards[shard.name].append(shard)
        buffers = dict(self.model.named_buffers())
        for name, value in values:
            # All ranks start from rank 0's values, even if the recipe drew them without the seed.
            self.world.overwrite([value])
            if name in buffers:
                buffers[name].copy_(value)
            for shard in shards[name]:
                shard.values.copy_(value.reshape(-1)[shard.start : shard.start + shard.size])

    def _compile(self, blocks: list[nn.Module]) -> None:
        backend = self.hardware.compile_backend
        if not self.strategy.compiles_blocks:
            self._loss = torch.compile(self._loss, backend=backend)
        elif not blocks:
            raise Refusal(
                "train.compile=true compiles block by block under this strategy, and no block was "
                "found.\nKeep the layers in an nn.ModuleList, or name them in blocks()."
            )
        else:
            for block in blocks:
                block.forward = torch.compile(block.forward, backend=backend)

    def _kernels(self) -> AbstractContextManager[Any]:
        if self._settings.compile:
            return nullcontext()
        return self.hardware.compute_context(self.strategy.precision.compute_dtype)

    def _reseed(self, *parts: object) -> None:
        seed = derive(self._seed, *parts)
        seed_host(seed)
        self.hardware.seed(seed)

    def accumulate(self, micro: MicroBatch, factor: float, last: bool) -> dict[str, Tensor]:
        """Add `factor` times a micro-batch's gradient to the step's. Returns the recipe's means."""
        self._reseed(self.recipe.step, micro.place)
        batch = self.hardware.to_device(micro.batch)
        means: dict[str, Tensor] = {}

        def call(model: nn.Module) -> Tensor:
            means.update(named_means(self._loss(model, batch)))
            return means["loss"]

        buffers = None if micro.weight else self.buffers.snapshot()  # a filler leaves no trace
        with self._kernels(), self.strategy.micro_batch_context(last):
            loss = self.strategy.module(call)
            if not loss.requires_grad:
                raise Failure(
                    "the recipe's loss() gave a tensor that no parameter affects.\n"
                    "To leave a batch out, have the recipe's weight() give 0 for it."
                )
            if self.compute_dtype is None:
                self.compute_dtype = observed_dtype(loss)
            if buffers is None and self._settings.activation_checkpointing:
                buffers = self.buffers.snapshot()  # recomputing would update BatchNorm again
            self.strategy.backward(loss.float() * factor, last)
        self.hardware.mark_step()
        if buffers:
            self.buffers.restore(buffers)
        return means

    @torch.no_grad()
    def infer(self, method: Callable[[nn.Module, Any], Any], micro: MicroBatch, offset: int) -> Any:
        """Call the recipe's `loss` or `predict` on the micro-batch that starts at `offset`."""
        self._reseed("evaluation", offset)
        # New containers, in case the recipe pops from them.
        batch = self.hardware.to_device(map_tensors(lambda tensor: tensor, micro.batch))
        results = []
        with self._kernels():
            self.strategy.evaluate(lambda model: results.append(method(model, batch)))
        self.hardware.mark_step()
        return results[0]

    def check_still_frozen(self) -> None:
        if thawed := [n for n in self.frozen if self.strategy.parameters[n].requires_grad]:
            raise Failure(
                f"{some(thawed)} were frozen when the run began, so the optimizer lacks them.\n"
                "Train them in a second run, with checkpoint.init_from."
            )


def build_model(recipe: Recipe, seed: int) -> nn.Module:
    seed_host(derive(seed, "model"))
    model = recipe.model()
    if not isinstance(model, nn.Module):
        raise Refusal(f"the recipe's model() gave a {type(model).__name__}, not an nn.Module.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise Refusal(f"{name} is lazy.\nRun one batch through the model in model().")
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise Refusal(
                f"{name} is {parameter.dtype}, and precision= chooses among real types of at most "
                "32 bits.\nBuild it in float32; view_as_complex can pair real numbers in forward."
            )
        parameter.data = parameter.data.contiguous()  # a shard is a run of its elements
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise Refusal(
                f"{name} has sparse gradients, which cannot be clipped or sharded.\n"
                "Use sparse=False."
            )
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise Refusal(
                f"{name} has extra state, which a checkpoint cannot hold.\nKeep it in buffers."
            )
    return model


def _aliases(model: nn.Module) -> dict[str, str]:
    """For each further name of a tied weight or of a reused module's buffer, its first name."""
    first: dict[int, str] = {}
    names = model.state_dict(keep_vars=True).items()
    return {n: first[id(t)] for n, t in names if first.setdefault(id(t), n) != n}
