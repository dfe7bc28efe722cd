"""One run's estimate: from a traced step where that is possible, and else from formulas."""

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
    held,
    rough_pass,
    with_after_step,
    with_buffers,
)
from launcher.estimation.subject import Subject, Workload
from launcher.estimation.tracing import MemoryTrace, trace
from launcher.hardware import CPU
from launcher.runs.plan import Plan
from launcher.strategies import Strategy
from launcher.strategies.assembly import assemble
from launcher.strategies.fsdp import FSDP

PARTS = ("weights", "gradients", "optimizer", "activations")
# What a GPU needs besides its tensors: the context, NCCL's buffers and the allocator's gaps.
_GPU_CONTEXT, _GPU_GAPS = 1.5e9, 0.05


@dataclass
class Estimate:
    """Memory is that of one rank, in bytes. The FLOPs are those of all ranks together."""

    parameters: int
    trainable_parameters: int
    micro_batch_size: int
    flops_per_step: int
    memory: dict[str, int]  # the most that each part ever takes
    at_peak: dict[str, int]  # what each takes when the total is highest
    peak_memory: int  # comparable with that in run.json
    needed_memory: int
    from_formula: list[str] = field(default_factory=list)  # the figures that were not traced
    notes: list[str] = field(default_factory=list)

    def fits(self, memory: int) -> bool | None:
        """None if that rests on activations which are only a guess."""
        if "activations" not in self.from_formula:
            return self.needed_memory <= memory
        return None if self.needed_memory - self.at_peak["activations"] <= memory else False


class Estimator:
    """Estimates one recipe under any settings."""

    def __init__(self, plan: Plan) -> None:
        self._on_gpu = on_gpu = assemble(plan)[1].hardware.device_type != "cpu"
        with self._rank(plan, is_first=True) as (_, _, subject):
            # A rank on a CPU has the interpreter, torch and the data in the same memory.
            self._process = 0 if on_gpu else psutil.Process().memory_info().rss
            self.parameter_counts = ParameterCounts.of(subject, plan.settings.seed)
            self.batch_size = subject.workload.batch_size

    def least_memory(self, plan: Plan) -> int:
        """A bound from below, which takes no trace."""
        parts = held(self.parameter_counts, *assemble(plan), state=0, on_gpu=self._on_gpu)
        return parts["weights"] + round(_GPU_CONTEXT if self._on_gpu else self._process)

    def __call__(self, plan: Plan) -> Estimate:
        parameter_counts, notes, on_gpu = self.parameter_counts, [], self._on_gpu
        plan, strategy = assemble(plan)
        # Offloading moves nothing on a CPU, so a trace cannot show it.
        is_traceable = type(strategy) is FSDP and not (strategy.offload and on_gpu)
        traced, is_whole = None, False
        for is_whole in (False, True) if is_traceable else (True,):
            with self._rank(plan) as (real, world, subject):
                workload = subject.workload
                has_buckets = world.size > 1 and not real.capabilities.shards
                chosen = UnshardedStrategy(real, has_buckets) if is_whole else real
                try:
                    traced = trace(plan, subject, chosen, world, on_gpu)
                    break
                except Refusal:
                    raise
                except Exception as error:  # the recipe's own code, which may need values
                    notes = [f"the step cannot be traced{users_line(error)}: {_brief(error)}"]

        if traced and notes and plan.data_ranks < plan.world_size:
            raise Refusal(
                f"the step runs with whole blocks, but with split ones {notes[0]}\n"
                "Check strategy.tensor_plan with `verify`."
            )
        figures = [*PARTS, "flops_per_step"]
        if traced is None:
            parts = held(parameter_counts, plan, strategy, ADAM_STATE, on_gpu)
            parts["activations"], flops = rough_pass(
                parameter_counts, workload.largest, strategy.precision.compute_dtype
            )
            traced = MemoryTrace(parts, parts, flops, [])
            notes.append(
                "the formulas take the optimizer for Adam, and each token or sample to go through "
                "each matrix once. For other models the activations may be far off."
            )
        elif is_whole and strategy.capabilities.shards:
            average = 4 * (plan.train.ema is not None)  # in bytes, since it is always in fp32
            each = traced.most["optimizer"] / parameter_counts.trainable - average
            state = (
                each / strategy.working_dtype.itemsize + average / strategy.master_dtype.itemsize
            )
            parts = held(parameter_counts, plan, strategy, state, on_gpu)
            parts["activations"] = traced.most["activations"]
            traced, figures = traced._replace(most=parts, at_peak=parts), list(PARTS[:3])
        else:
            figures = ["gradients"] * has_buckets  # DDP itself cannot be traced
        if "weights" in figures and strategy.capabilities.shards:
            engine = strategy.footprint(plan, parameter_counts.sizes)
            if engine and not (on_gpu and plan.settings.strategy.offload):
                most, at_peak = with_buffers(traced.most, engine, parameter_counts)
                traced, figures = traced._replace(most=most, at_peak=at_peak), [*figures, "buffers"]
            else:
                notes.append("the peak is a lower bound: the engine's buffers are left out.")
        most, at_peak = with_after_step(traced.most, traced.at_peak, parameter_counts, strategy)
        traced = traced._replace(most=most, at_peak=at_peak)
        splits = 1 if is_whole else plan.world_size // plan.data_ranks
        notes += [f"a branch on a value{place} is taken as false." for place in traced.guesses]
        notes += ["train.compile is left out. It tends to need less."] * plan.train.compile
        if workload.evaluates_more:
            notes.append("evaluation is left out, and its batches are larger than the training's.")
        if on_gpu and strategy.precision.narrowest_dtype.itemsize == 1:
            notes.append("fp8 is traced as it is emulated, with copies that a GPU does not make.")
        return self._total(traced, workload, splits, figures, notes)

    def _total(
        self,
        traced: MemoryTrace,
        workload: Workload,
        splits: int,
        figures: list[str],
        notes: list[str],
    ) -> Estimate:
        parameter_counts = self.parameter_counts
        nothing = dict.fromkeys(PARTS, 0)
        memory, at_peak = nothing | traced.most, nothing | traced.at_peak
        peak = needed = sum(at_peak.values())
        if self._on_gpu:
            needed = round(peak * (1 + _GPU_GAPS) + _GPU_CONTEXT)
        else:
            memory["process"] = at_peak["process"] = self._process
            # Each rank builds the whole model before it takes its part.
            if (start := parameter_counts.built_bytes + at_peak["weights"] / 2) > peak:
                notes.append("the peak comes at the start. Build the model on the meta device.")
            peak = needed = round(max(peak, start)) + self._process
        return Estimate(
            parameters=parameter_counts.parameters,
            trainable_parameters=parameter_counts.trainable,
            micro_batch_size=workload.largest.samples,
            flops_per_step=round(traced.flops * workload.per_step * splits),
            memory=memory,
            at_peak=at_peak,
            peak_memory=peak,
            needed_memory=needed,
            from_formula=figures,
            notes=notes,
        )

    @contextmanager
    def _rank(
        self, plan: Plan, is_first: bool = False
    ) -> Iterator[tuple[Strategy, World, Subject]]:
        _, strategy = assemble(plan)
        if self._on_gpu:
            strategy.hardware = CPU(fast_kernels=False)
        with fake_world(plan.world_size) as everyone:
            world = strategy.arrange(everyone)
            # Each trace needs a new recipe, whose `prepare` would print the same again.
            with nullcontext() if is_first else redirect_stdout(io.StringIO()):
                subject = Subject.of(plan, world.data)
            yield strategy, world, subject


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
