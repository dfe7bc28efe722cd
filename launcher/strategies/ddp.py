"""`strategy=ddp`, the default: torch's `DistributedDataParallel`, with optional local SGD."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from launcher.base.errors import Failure, Refusal, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals.collectives import GradBucket
from launcher.model.graph import unused
from launcher.records.plan import Plan
from launcher.strategies.base import Clip, Setup, Strategy
from launcher.strategies.capabilities import Capabilities
from launcher.strategies.gradients import sum_of_squares, unused_error
from launcher.targets import Factory, parameters
from launcher.values import Count, Positive


class DDP(Strategy):
    """Replicates the model on every rank and all-reduces its gradients. One rank is not wrapped.

    The `comm_*` arguments build a DDP communication hook. With `model_averaging_period`, ranks step
    on their own gradients and average their weights every so many updates. The other arguments are
    those of `DistributedDataParallel`.
    """

    def __init__(
        self,
        find_unused_parameters: bool = True,
        static_graph: bool = False,
        bucket_cap_mb: Positive | None = None,
        comm_hook: Factory | None = None,
        comm_state: Factory | None = None,
        comm_wrapper: Factory | None = None,
        model_averaging_period: Count | None = None,
        **plugins: Any,
    ) -> None:
        super().__init__(**plugins)
        self.find_unused_parameters = find_unused_parameters and not static_graph
        self.static_graph = static_graph
        self.bucket_cap_mb = bucket_cap_mb
        self.comm_hook = comm_hook
        self.comm_state = comm_state
        self.comm_wrapper = comm_wrapper
        self.model_averaging_period = model_averaging_period
        self._unused_at_first: list[str] | None = None
        self._steps_since_averaging = 0

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            keeps_memory_format=True, lets_ranks_drift=bool(self.model_averaging_period)
        )

    @property
    def needs_warmup_pass(self) -> bool:
        # DDP rebuilds its buckets after its first pass, and among three or more ranks that
        # changes the order of the sums. A resumed run must not take its first step before then.
        # Where it looks for unused parameters, it leaves the buckets as they are.
        return self.world.size > 2 and not self.find_unused_parameters

    def check(self, plan: Plan) -> None:
        if self.comm_hook is None and (self.comm_state or self.comm_wrapper):
            raise Refusal(
                "strategy.comm_state and strategy.comm_wrapper belong to a hook, and none is set.\n"
                "Set strategy.comm_hook._target_ too."
            )
        if (
            _function_name(self.comm_hook) == "post_localSGD_hook"
            and not self.model_averaging_period
        ):
            raise Refusal(
                "post_localSGD_hook lets the ranks' weights drift apart unless they are averaged.\n"
                "Set strategy.model_averaging_period."
            )
        for key in ("comm_hook", "model_averaging_period"):
            if getattr(self, key) and plan.world_size == 1:
                notice(f"strategy.{key} does not apply to one rank.")
            elif getattr(self, key):
                notice(
                    f"strategy.{key} may change the arithmetic, so this run need not match other "
                    "strategies, nor resume exactly."
                )

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        module, optimizer = super().wrap(job)
        if job.world.size == 1:
            return module, optimizer
        self._trainable = {n: p for n, p in job.parameters.items() if p.requires_grad}
        ddp = DistributedDataParallel(
            module,
            device_ids=None,  # the batch is on the device already
            broadcast_buffers=False,  # the launcher synchronises buffers, under every strategy
            bucket_cap_mb=self.bucket_cap_mb,
            find_unused_parameters=self.find_unused_parameters,
            static_graph=self.static_graph,
            gradient_as_bucket_view=True,
        )
        if hook := self.comm_hook or (_no_reduce_hook if self.model_averaging_period else None):
            if self.comm_wrapper:
                hook = self.comm_wrapper(hook)
            if isinstance(hook, partial):  # DDP logs the hook's name
                update_wrapper(hook, hook.func)
            ddp.register_comm_hook(self._hook_state(job.plan), hook)
        return ddp, optimizer

    def _hook_state(self, plan: Plan) -> object:
        if self.comm_state is None:
            return None
        accepted = parameters(getattr(self.comm_state, "func", self.comm_state))[0]
        groups: dict[str, Any] = {}
        if "process_group" in accepted:
            groups["process_group"] = None
        if "subgroup" in accepted:  # the ranks that still all-reduce gradients in post-local SGD
            groups["subgroup"] = dist.new_subgroups(plan.devices if plan.nodes > 1 else 1)[0]
        return self.comm_state(**groups)

    def micro_batch_context(self, last: bool) -> AbstractContextManager[Any]:
        if isinstance(self.module, DistributedDataParallel) and not self._reduces(last):
            return self.module.no_sync()
        return nullcontext()

    def _reduces(self, last: bool) -> bool:
        # A static graph cannot start under `no_sync`. All-reducing after each micro-batch gives the
        # same gradient, since averaging leaves the part that is already equal on all ranks alone.
        return last or self.static_graph

    def backward(self, loss: Tensor, last: bool) -> None:
        if self.world.size > 1 and self._reduces(last) and not self.find_unused_parameters:
            self._check_unused(unused(loss, self._trainable))
        loss.backward()

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        # Bypass DDP, which would record this pass as the first of a static graph.
        module = self.module
        (module.module if isinstance(module, DistributedDataParallel) else module)(call)

    def _check_unused(self, names: list[str]) -> None:
        fix = "set strategy.find_unused_parameters=true"
        if not self.static_graph:
            if names:
                raise unused_error(names, fix)
            return
        if self._unused_at_first is None:
            self._unused_at_first = self.world.broadcast(names)
        if changed := sorted(set(names) ^ set(self._unused_at_first)):
            raise Failure(
                f"{some(changed)} get a gradient in only some micro-batches, so the graph is not "
                f"static.\nUse strategy.static_graph=false, and {fix}."
            )

    def grad_norm(self) -> float:
        if not self.model_averaging_period:
            return super().grad_norm()
        # The ranks' gradients differ, but they must clip by one norm and skip the same steps.
        squares = self.world.sum(sum_of_squares(self.gradients(), self.world.device))
        return math.sqrt(self.coalesced.send(squares) / self.world.size)

    def step(self, clip: Clip) -> float:
        norm = super().step(clip)
        if self.model_averaging_period and math.isfinite(norm):
            self._steps_since_averaging += 1
            if self._steps_since_averaging == self.model_averaging_period:
                self.settle()
        return norm

    @torch.no_grad()
    def settle(self) -> None:
        if self._steps_since_averaging and self.world.size > 1:
            for parameter in self._trainable.values():
                self.world.sum(parameter).div_(self.world.size)
        self._steps_since_averaging = 0


def _no_reduce_hook(state: object, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Local SGD: gradients stay on their rank, and only the weights are ever averaged."""
    result: torch.futures.Future[Tensor] = torch.futures.Future()
    result.set_result(bucket.buffer())
    return result


def _function_name(function: Callable[..., Any] | None) -> str | None:
    return getattr(getattr(function, "func", function), "__name__", None)
