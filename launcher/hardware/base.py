import os
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.base.errors import Refusal
from launcher.base.memory import peak_host_memory
from launcher.base.nested import map_tensors
from launcher.distributed.place import Place
from launcher.runs.plan import Plan
from launcher.values import Count, Positive

_HOST = torch.device("cpu")


class Hardware:
    """A kind of device, and how a rank is set up on it. The base class is a plain CPU."""

    name = "cpu"
    device_type = "cpu"
    backend = "gloo"
    compile_backend = "inductor"
    resource: str | None = None  # what SLURM calls these devices
    forkable = True  # whether a rank may be forked from a process that has imported torch
    pins_memory = False
    has_fused_adam = True

    def __init__(
        self,
        devices: Count = 1,
        nodes: Count = 1,
        threads: Count | None = None,
        peak_tflops: Positive | None = None,
    ) -> None:
        self.devices = devices
        self.nodes = nodes
        self.threads = threads
        self.peak_tflops = peak_tflops
        self.device = _HOST  # until `setup`

    def count(self) -> int | None:
        """How many devices this machine has; None if any number of ranks can share it."""
        return None

    def check(self, plan: Plan) -> None:
        """Refuse what no machine of this kind could run. It may be called on a login node."""

    def check_machine(self, dtype: torch.dtype) -> None:
        """Refuse if this machine cannot run the job, computing in `dtype`."""
        count = self.count()
        if count == 0:
            raise Refusal(
                f"hardware={self.name}: this machine has no such device that torch "
                f"{torch.__version__} can use.\n"
                "Install a torch that is built for it, or use hardware=cpu, or cluster=slurm to "
                "run elsewhere."
            )
        if count is not None and self.devices > count:
            raise Refusal(
                f"hardware.devices={self.devices}, but this machine has {count} of {self.name}.\n"
                f"Use hardware.devices={count} or fewer."
            )

    def import_environment(self) -> dict[str, str]:
        """The variables that must be set before a rank imports torch."""
        return {}

    def environment(self, place: Place) -> dict[str, str | None]:
        """The variables that a rank runs with; None unsets one."""
        variables: dict[str, str | None] = {
            "RANK": str(place.rank),
            "WORLD_SIZE": str(place.size),
            "LOCAL_RANK": str(place.device_index),  # engines choose their device by it
            "LOCAL_WORLD_SIZE": str(place.local_size),
            # On an accelerator, transformers would download kernels and swap them in mid-run.
            "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "0"),
        }
        if place.size == place.local_size:
            loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                variables[name] = os.environ.get(name, loopback)
        return variables

    @contextmanager
    def activate(self, place: Place) -> Iterator[None]:
        """Set this process up as one rank, and put its environment back afterwards."""
        variables = self.environment(place)
        before = {name: os.environ.get(name) for name in variables}
        _export(variables)
        try:
            torch.set_num_threads(self.threads or _default_threads(place))
            self.setup(place)
            yield
        finally:
            _export(before)

    def setup(self, place: Place) -> None:
        """Choose `self.device`. The environment is set, and there is no process group yet."""

    def favour_memory(self) -> None:
        """Called when a run is sharded, whose user wants memory more than speed."""

    def seed(self, seed: int) -> None:
        """Seed the device's own generator."""

    def to_device(self, batch: Any) -> Any:
        if self.device == _HOST:
            return batch

        def move_object(item: Any) -> Any:
            return item.to(self.device) if callable(getattr(item, "to", None)) else item

        return map_tensors(self.move, batch, move_object)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """Entered around each forward and backward pass that is not compiled."""
        return nullcontext()

    def side_context(self) -> AbstractContextManager[Any]:
        """A context in which another thread can read what the device has been told to compute so
        far, even if later work on it gets stuck. It is made before each step, and rarely entered.
        """
        return nullcontext()

    def mark_step(self) -> None:
        """Called after a backward pass, an optimizer step and an evaluation step."""

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        """The most operations per second that one device can do in `dtype`, if that is known."""
        return self.peak_tflops and self.peak_tflops * 1e12

    def peak_memory(self) -> int:
        """The most bytes that this rank has held on its device."""
        return peak_host_memory()


def _export(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _default_threads(place: Place) -> int:
    for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // (place.local_size * place.jobs_at_once))
