"""`hardware=hpu`: Intel Gaudi, through its PyTorch bridge. This has not run on a Gaudi."""

import importlib
import importlib.util
import os
from typing import Any

import torch

from launcher.base.errors import Refusal, Unsupported
from launcher.base.notices import notice
from launcher.distributed.place import Place
from launcher.hardware.base import Hardware
from launcher.records.plan import Plan

_CARDS_IN_A_NODE = 8


class HPU(Hardware):
    """A Gaudi card per rank, in eager mode or, with `lazy`, in lazy mode."""

    name = "hpu"
    device_type = "hpu"
    backend = "hccl"
    compile_backend = "hpu_backend"
    resource = "hpu"
    forkable = False  # the bridge reads its mode as torch is imported
    has_fused_adam = False

    def __init__(self, lazy: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.lazy = lazy

    def count(self) -> int:
        return int(_bridge("hpu").device_count())

    def check(self, plan: Plan) -> None:
        if plan.pack > 1:
            raise Unsupported(
                f"hardware=hpu cannot run cluster.pack={plan.pack}: a Gaudi serves one process.\n"
                "Leave cluster.pack out."
            )
        if self.lazy and plan.train.compile:
            raise Unsupported(
                "hardware.lazy=true cannot run train.compile=true: Gaudi compiles in eager mode.\n"
                "Use hardware.lazy=false or train.compile=false."
            )

    def import_environment(self) -> dict[str, str]:
        return {"PT_HPU_LAZY_MODE": str(int(self.lazy))}

    def check_machine(self, dtype: torch.dtype) -> None:
        if importlib.util.find_spec("habana_frameworks") is None:
            raise Refusal(
                "hardware=hpu needs an Intel Gaudi and its PyTorch bridge (habana_frameworks), "
                "which is not installed.\nUse hardware=cpu or hardware=cuda, or run on a Gaudi."
            )
        super().check_machine(dtype)

    def environment(self, place: Place) -> dict[str, str | None]:
        return {
            **super().environment(place),
            "ID": str(place.device_index),
            "HCCL_DISTRIBUTED_BACKEND": "1",
            **self.import_environment(),
            # The bridge never overwrites it, so ranks that inherited one would share a card.
            "HLS_MODULE_ID": None,
        }

    def setup(self, place: Place) -> None:
        is_partial = place.size > 1 and place.local_size < _CARDS_IN_A_NODE
        if is_partial and not os.environ.get("HABANA_VISIBLE_MODULES"):
            notice(
                "the run takes the node's first Gaudis. If another job has those, export "
                "HABANA_VISIBLE_MODULES with the free ones, such as 4,5,6,7."
            )
        self._core = _bridge("core")
        _bridge("distributed.hccl").initialize_distributed_hpu(
            world_size=place.size, rank=place.rank, local_rank=place.device_index
        )
        self.device = torch.device(self.device_type)

    def seed(self, seed: int) -> None:
        # The bridge wraps this one function, to give compiled graphs their new seeds too.
        torch.manual_seed(seed)
        _bridge("hpu.random").manual_seed(seed)

    def mark_step(self) -> None:
        if self.lazy:
            self._core.mark_step()

    def peak_memory(self) -> int:
        return int(_bridge("hpu").max_memory_allocated())


def _bridge(module: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{module}")
