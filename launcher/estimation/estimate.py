"""Estimate one run: from a traced step where that is possible, and otherwise from formulas."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field

import psutil

from launcher.base.callers import users_line
from launcher.base.errors import Refusal
from launcher.distributed.world import World
from launcher.estimation.fakes import UnshardedStrategy, fake_world
from launcher.estimation.formulas import (
    ADAM_STATE,
    ParameterCounts,
    estimate_pass,
    frozen_memory,
    with_after_step,
    with_engine_buffers,
    zero_memory,
)
from launcher.estimation.inputs import TraceInputs, Workload
from launcher.estimation.tracing import MemoryTrace, trace
from launcher.hardware import CPU
from launcher.marks import rollout_of
from launcher.records.plan import Plan
from launcher.strategies import Strategy
from launcher.strategies.assembly import assemble
from launcher.strategies.fsdp import FSDP

PARTS = ("weights", "gradients", "optimizer", "activations")
# What a GPU needs besides its tensors: the CUDA context, NCCL's buffers and fragmentation.
_GPU_CONTEXT, _GPU_GAPS = 1.5e9, 0.05


@dataclass
class Estimate:
    """What `estimate` reports. Memory is in bytes on one rank. FLOPs are summed over all ranks."""

    parameters: int
    trainable_parameters: int
    micro_batch_size: int
    flops_per_step: int
    memory: dict[str, int]  # each category's own maximum
    at_peak: dict[str, int]  # each category's size when the total is highest
    peak_memory: int  # comparable with that in run.json
    needed_memory: int  # the peak, plus a GPU's overhead
    from_formula: list[str] = field(default_factory=list)  # the figures that were not traced
    notes: list[str] = field(default_factory=list)

    def fits(self, memory: int) -> bool | None:
        """Whether the run fits, or None if that depends on activations which were not traced."""
        if "activations" not in self.from_formula:
            return self.needed_memory <= memory
        return None if self.needed_memory - self.at_peak["activations"] <= memory else False


class Estimator:
    """Estimates one recipe under many plans. The `estimate` command calls it with each plan."""

    def __init__(self, plan: Plan) -> None:
        self._on_gpu = on_gpu = assemble(plan)[1].hardware.device_type != "cpu"
        with self._fake_rank(plan, is_first=True) as (_, _, inputs):
            # A rank on a CPU has the interpreter, torch and the data in the same memory.
            self._process_memory = 0 if on_gpu else psutil.Process().memory_info().rss
            self.counts = ParameterCounts.of(inputs, plan.settings.seed)
            self._has_rollout = bool(rollout_of(inputs.recipe))
            self.batch_size = inputs.workload.batch_size

    def memory_lower_bound(self, plan: Plan) -> int:
        """Return a bound from the weights alone, which is cheap since it needs no trace."""
        parts = zero_memory(self.counts, *assemble(plan), state=0, on_gpu=self._on_gpu)
        return parts["weights"] + round(_GPU_CONTEXT if self._on_gpu else self._process_memory)

    def __call__(self, plan: Plan) -> Estimate:
        """Trace the real strategy if it is FSDP, and else an unsharded one scaled by formulas."""
        counts, notes, on_gpu = self.counts, [], self._on_gpu
        plan, strategy = assemble(plan)
        # Offloading moves nothing on a CPU, so a trace cannot show it.
        is_traceable = type(strategy) is FSDP and not (strategy.offload and on_gpu)
        traced, is_unsharded = None, False
        for is_unsharded in (False, True) if is_traceable else (True,):
            with self._fake_rank(plan) as (real, world, inputs):
                workload = inputs.workload
                has_buckets = world.size > 1 and not real.capabilities.shards
                chosen = UnshardedStrategy(real, has_buckets) if is_unsharded else real
                try:
                    traced = trace(plan, inputs, chosen, world, on_gpu)
                    break
                except Refusal:
                    raise
                except Exception as error:  # the recipe's code may need real tensor values
                    notes = [f"the step cannot be traced{users_line(error)}: {_first_line(error)}"]

        if traced and notes and plan.data_ranks < plan.world_size:
            raise Refusal(
                f"the step runs with whole blocks, but with split ones {notes[0]}\n"
                "Check strategy.tensor_plan with `verify`."
            )
        from_formula = [*PARTS, "flops_per_step"]
        average = 4 * (plan.train.ema is not None)  # in bytes, since it is always in fp32
        if traced is None:
            state = ADAM_STATE + average / strategy.master_dtype.itemsize
            parts = zero_memory(counts, plan, strategy, state, on_gpu)
            parts["activations"], flops = estimate_pass(
                counts, workload.largest, strategy.precision.compute_dtype
            )
            traced = MemoryTrace(parts, parts, flops, [])
            notes.append(
                "the formulas take the optimizer for Adam, and each token or sample to go through "
                "each matrix once. For other models the activations may be far off."
            )
        elif is_unsharded and strategy.capabilities.shards:
            bytes_per_parameter = traced.most["optimizer"] / counts.trainable - average
            state = (
                bytes_per_parameter / strategy.working_dtype.itemsize
                + average / strategy.master_dtype.itemsize
            )
            parts = zero_memory(counts, plan, strategy, state, on_gpu)
            parts["activations"] = traced.most["activations"]
            traced, from_formula = traced._replace(most=parts, at_peak=parts), list(PARTS[:3])
        else:
            from_formula = ["gradients"] * has_buckets  # DDP itself cannot be traced
        if "weights" in from_formula and strategy.capabilities.shards:
            engine = strategy.footprint(plan, counts.sizes)
            if engine and not (on_gpu and plan.settings.strategy.offload):
                maxima, at_peak = with_engine_buffers(traced.most, engine, counts)
                traced = traced._replace(most=maxima, at_peak=at_peak)
                from_formula.append("buffers")
            else:
                notes.append("the peak is a lower bound: the engine's buffers are left out.")
        maxima, at_peak = with_after_step(traced.most, traced.at_peak, counts, strategy)
        if frozen := frozen_memory(counts, plan, strategy):
            maxima, at_peak = (parts | {"frozen": frozen} for parts in (maxima, at_peak))
        if self._has_rollout and "weights" in strategy.capabilities.shards:
            notes.append("the rollout also gathers all weights at once, if there is room for them.")
        traced = traced._replace(most=maxima, at_peak=at_peak)
        splits = 1 if is_unsharded else plan.world_size // plan.data_ranks
        notes += [f"a branch on a value{place} is taken as false." for place in traced.guesses]
        notes += ["train.compile is left out. It tends to need less."] * plan.train.compile
        if workload.has_larger_eval_batch:
            notes.append("evaluation is left out, and its batches are larger than the training's.")
        if on_gpu and strategy.precision.narrowest_dtype.itemsize == 1:
            notes.append("fp8 is traced as it is emulated, with copies that a GPU does not make.")
        return self._make_estimate(traced, workload, splits, from_formula, notes)

    def _make_estimate(
        self,
        traced: MemoryTrace,
        workload: Workload,
        splits: int,
        from_formula: list[str],
        notes: list[str],
    ) -> Estimate:
        counts = self.counts
        zeros = dict.fromkeys(PARTS, 0)
        memory, at_peak = zeros | traced.most, zeros | traced.at_peak
        peak = needed = sum(at_peak.values())
        if self._on_gpu:
            needed = round(peak * (1 + _GPU_GAPS) + _GPU_CONTEXT)
        else:
            memory["process"] = at_peak["process"] = self._process_memory
            # Each rank builds the full model before it shards it.
            if (start := counts.built_bytes + at_peak["weights"] / 2) > peak:
                notes.append("the peak comes at the start. Build the model on the meta device.")
            peak = needed = round(max(peak, start)) + self._process_memory
        return Estimate(
            parameters=counts.parameters,
            trainable_parameters=counts.trainable,
            micro_batch_size=workload.largest.samples,
            flops_per_step=round(traced.flops * workload.per_step * splits),
            memory=memory,
            at_peak=at_peak,
            peak_memory=peak,
            needed_memory=needed,
            from_formula=from_formula,
            notes=notes,
        )

    @contextmanager
    def _fake_rank(
        self, plan: Plan, is_first: bool = False
    ) -> Iterator[tuple[Strategy, World, TraceInputs]]:
        """Set this process up as rank 0 of the plan's world, with a newly built recipe."""
        _, strategy = assemble(plan)
        if self._on_gpu:
            strategy.hardware = CPU(fast_kernels=False)
        with fake_world(plan.world_size) as all_ranks:
            world = strategy.arrange(all_ranks)
            # Each trace needs a new recipe, whose `prepare` would print the same again.
            with nullcontext() if is_first else redirect_stdout(io.StringIO()):
                inputs = TraceInputs.of(plan, world.data)
            yield strategy, world, inputs


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
