"""Plugins of each kind, written against release 0.1.0, with CHANGELOG.md's upgrade steps.

They note what they are handed.
"""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from launcher import Unsupported, notice
from launcher.hardware import CPU, CUDA, HPU, Auto, Hardware
from launcher.loggers import Logger, TensorBoard, WandB
from launcher.precision import HalfPrecision, LossScaler, MixedPrecision, Precision
from launcher.schedules import Constant, Cosine, Linear, Schedule
from launcher.strategies import DDP, HPUParallel, Setup, Shard, SingleDevice, Strategy

IMPORTED = (
    *(CUDA, HPU, Auto, Hardware, TensorBoard, WandB, HalfPrecision, Precision),
    *(Constant, Linear, Schedule, HPUParallel, SingleDevice),
)
SEEN = {}


def about(plan):
    return {
        "train": [plan.train.steps, plan.train.batch_size, plan.train.micro_batches(2)],
        "largest": plan.train.largest_micro_batch(2),
        "keep": plan.checkpoint.keep,
        "layout": [plan.devices, plan.nodes, plan.world_size],
        "choices": [plan.choice("precision"), plan.choices["strategy"]],
        "config": [plan.config["seed"], plan.config["optimizer"]["lr"]],
        "asked": plan.asked["train"]["clip_norm"],
        "override": plan.overrides[0],
        "paths": [type(plan.folder).__name__, type(plan.cwd).__name__],
        "run": plan.run.path == Path(plan.folder),
    }


class Averaging(Strategy):
    """Data parallelism from the base class and the world's collectives alone."""

    needs_process_group = True
    needs_warmup_pass = True

    def __init__(self, label: str = "", **plugins):
        super().__init__(**plugins)
        self.label = label
        self.passes = 0

    def check(self, plan):
        if plan.train.compile:
            raise Unsupported(f"{plan.choice('strategy')} cannot be compiled.")
        self.checked = about(plan)
        notice("from the strategy")

    def reconcile(self, plan):
        plan = plan.with_values({"train.clip_norm": 0.25})
        return replace(plan, files={**plan.files, "theirs.json": {"label": self.label}})

    def wrap(self, job: Setup):
        world = job.world
        shared = torch.full([2], float(world.rank))
        world.overwrite([shared], 1)
        world.barrier()
        notice("from a rank")
        SEEN["strategy"] = {
            "checked": self.checked,
            "clip_norm": job.plan.train.clip_norm,
            "world": [world.size, world.device.type, world.gather(world.rank)],
            "messages": [world.broadcast(world.rank, 1), world.gather_numbers([world.rank])],
            "overwritten": shared.tolist(),
            "parameters": list(job.parameters),
            "blocks": len(job.blocks),
        }
        return job.objective.to(world.device), job.make_optimizer(job.parameters)

    def backward(self, loss, last):
        loss.backward()
        SEEN["passes"] = self.passes = self.passes + 1
        for gradient in self.gradients() if last else []:
            self.world.sum(gradient).div_(self.world.size)

    def shards(self):
        return [Shard(name, 0, p.numel(), p) for name, p in self.parameters.items()]


class Hooked(DDP):
    def __init__(self, watch: Callable[..., Any], **options):
        super().__init__(**options)
        self.watch = watch

    def step(self, clip):
        def watched(optimizer, norm):
            SEEN["watched"] = self.watch(norm) > 0
            clip(optimizer, norm)

        return super().step(watched)


class Steady(LossScaler):
    def update(self, overflowed):
        self.scale += 1


class Careful(MixedPrecision):
    def __init__(self, **options):
        super().__init__("float16", **options)

    def check(self, plan):
        super().check(plan)
        notice("from the precision")
        SEEN["precision"] = plan.config["precision"]["initial_scale"]


class Noting(CPU):
    def import_environment(self):
        return {**super().import_environment(), "THEIR_MODE": "on"}

    def environment(self, place):
        return {**super().environment(place), "THEIR_INDEX": str(place.device_index)}

    def setup(self, place):
        SEEN["hardware"] = {
            "place": [place.rank, place.size, place.local_rank, place.local_size],
            "sharing": [place.first_device, place.jobs_at_once, type(place.attempt).__name__],
            "environment": [os.environ["THEIR_MODE"], os.environ["THEIR_INDEX"]],
        }


class Halving(Cosine):
    def decay(self, progress):
        return super().decay(progress) / 2


class Keeping(Logger):
    def __init__(self, name: str):
        self.name = name

    def open(self, folder, config, step):
        self.file = folder / self.name
        SEEN["logger"] = [type(config).__name__, config["train"]["steps"], step]

    def log(self, row):
        SEEN.setdefault("steps", []).append(row["step"])

    def close(self):
        self.file.write_text(json.dumps(SEEN))
