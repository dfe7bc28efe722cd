"""The `DeepSpeed` strategy. Whatever needs the engine itself is in internals.py."""

import importlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.libraries import require
from launcher.base.notices import notice
from launcher.distributed.shard import Shard
from launcher.records.plan import Plan
from launcher.strategies.base import Clip, Setup, Strategy
from launcher.strategies.capabilities import ZERO_STAGES, Capabilities, Feature, untraceable_hooks
from launcher.strategies.deepspeed import buffers
from launcher.strategies.deepspeed.precision import DeepSpeedPrecision
from launcher.strategies.deepspeed.reconcile import SAVED_AS, reconcile, stage_of
from launcher.strategies.deepspeed.user_config import load, unchecked_blocks
from launcher.strategies.engine import (
    ENGINE_DEVICES,
    EngineStrategy,
    frozen_master_shards,
    notice_bf16_accumulation,
)
from launcher.strategies.footprint import Footprint, ModelSizes
from launcher.strategies.gradients import sum_of_squares


class DeepSpeed(EngineStrategy):
    """Trains through a DeepSpeed engine, with the run's own optimizer, schedule and loss scale.

    `config` is a DeepSpeed JSON file or mapping. `reconcile` fills it in from the run, with `stage`
    and `offload`, and refuses it if the two disagree.
    """

    engine_precision: DeepSpeedPrecision

    def __init__(
        self,
        stage: Literal[0, 1, 2, 3] | None = None,
        offload: bool | None = None,
        config: str | dict[str, Any] | None = None,
        **plugins: Any,
    ) -> None:
        super().__init__(**plugins)
        self.asked_stage = stage
        self.offload = offload
        self.config = config

    @property
    def capabilities(self) -> Capabilities:
        cannot: dict[Feature, str] = {}
        if self.stage == 3:
            cannot["compile"] = f"at stage 3, {untraceable_hooks('strategy.stage=2')}"
        return Capabilities(ZERO_STAGES[self.stage], ENGINE_DEVICES, cannot=cannot)

    def reconcile(self, plan: Plan) -> Plan:
        require(plan.choice("strategy"), "deepspeed", ">=0.20.3,<0.21")
        source, given = load(self.config)
        is_new = not plan.files.get(SAVED_AS)  # false on a rank: the command has done this
        plan = reconcile(source, given, plan, self.precision, self.asked_stage, self.offload)
        if is_new and (blocks := unchecked_blocks(given)):
            from launcher.strategies.deepspeed.internals import check_blocks

            check_blocks(source, blocks)
        self.config = plan.settings.strategy.config
        return plan

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if self.master_dtype != self.precision.weight_dtype:
            notice(f"DeepSpeed keeps fp32 master weights under {plan.choice('precision')} too.")
        if self.stage == 1 and self.precision.compute_dtype == torch.bfloat16:
            notice_bf16_accumulation(plan, "strategy.stage=2")

    @property
    def stage(self) -> int:
        assert isinstance(self.config, dict), "reconcile() comes first"
        return stage_of(self.config)

    @property
    def master_dtype(self) -> torch.dtype:
        return self.engine_precision.master_dtype(self.stage)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.engine_precision.working_dtype(self.stage)

    def footprint(self, plan: Plan, sizes: ModelSizes) -> Footprint | None:
        assert isinstance(self.config, dict)
        if not self.stage:
            return None
        ranks, itemsize = plan.world_size, self.working_dtype.itemsize
        zero = self.config["zero_optimization"]
        return buffers.footprint(zero, sizes, ranks, itemsize, plan.train.may_accumulate(ranks))

    def import_engine(self) -> None:
        importlib.import_module("launcher.strategies.deepspeed.internals")

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        from launcher.strategies.deepspeed import internals

        assert isinstance(self.config, dict)
        self._frozen = frozen_master_shards(job) if self.is_sharded else []
        config = {**self.config, **self.engine_precision.config(self.stage)}
        self._engine = internals.Engine(job, config, self.working_dtype)
        return self._engine.module, self._engine.optimizer

    def micro_batch_context(self, last: bool) -> AbstractContextManager[Any]:
        return self._engine.pass_context(has_backward=True)

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        with self._engine.pass_context(has_backward=False):
            super().evaluate(call)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss = loss.clone()  # the engine would divide the gradient of its own output
        with self._unused_tracker.backward(loss, self._trainable) as unused_names:
            self._engine.begin_backward(unused_names)
            self.engine_precision.backward(
                self.module, self._engine.leaf_modules.with_anchors(loss)
            )
        self._engine.end_pass()

    def step(self, clip: Clip) -> float:
        # The engine finishes reducing inside its step, so the norm is first known in there. ZeRO
        # steps each of its flat tensors in turn, or none if the gradient is not finite.
        clip = self.sparing_unreached(clip)
        norms: list[float] = []

        def measure_once() -> float:
            if not norms:
                norms.append(self.grad_norm())
            return norms[0]

        def update() -> None:
            if math.isfinite(norm := measure_once()):
                with self._engine.gradients_by_parameter():
                    clip(self.optimizer, norm)
                    self.optimizer.step()

        self._step_engine(measure_once, update)
        return norms[0] if norms else math.inf

    def grad_norm(self) -> float:
        if not self.is_sharded:
            return super().grad_norm()
        if self._engine.offloads:  # it has measured each gradient before sending it to the host
            return self.coalesced.send(self._engine.zero_norm())
        squares = sum_of_squares(self._engine.reduced_gradients(), self.world.device)
        return math.sqrt(self.coalesced.send(squares, is_part=True))

    def discard_gradients(self) -> None:
        self._step_engine(measure_norm=lambda: 0.0, update=lambda: None)

    def _step_engine(self, measure_norm: Callable[[], float], update: Callable[[], None]) -> None:
        self._engine.measure_norm, self._engine.proxy.on_step = measure_norm, update
        self.engine_precision.step(self.module)

    def gathered_together(self) -> list[list[str]]:
        return self._engine.leaf_modules.units(self._trainable) if self.stage == 3 else []

    def gathering_modules(self) -> list[nn.Module]:
        inner = self._engine.leaf_modules.inner_modules()
        return [module for module in super().gathering_modules() if module not in inner]

    def is_at_rest(self, tensor: Tensor) -> bool:
        return self._engine.is_partitioned(tensor)

    def settle(self) -> None:
        self._engine.release_gathered()

    def shards(self) -> list[Shard]:
        if self.is_sharded:
            return [*self._engine.masters, *self._frozen]
        return Strategy.shards(self)

    def working_shards(self) -> list[Shard]:
        return self._engine.working_copies() if self.is_sharded else []

    def teardown(self) -> None:
        self._engine.module.destroy()
