"""`Hardware`, the base class of everything that can be chosen with `hardware=`."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.base.errors import Refusal
from launcher.base.memory import free_host_memory, peak_host_memory
from launcher.base.nested import map_tensors
from launcher.distributed.place import Place
from launcher.records.plan import Plan
from launcher.values import Count, Positive

_HOST = torch.device("cpu")


class Hardware:
    """A kind of device, and how a rank is set up on it. The base class is a plain CPU.

    The command builds one and calls `import_environment` and `check`, and also `check_machine` if
    the job will run on that machine. Each rank builds its own, calls all three, and then trains
    inside `activate`. No method may use a collective.

    A new accelerator sets the class attributes, and overrides at least `count`, `setup`, `seed` and
    `peak_memory`.
    """

    name = "cpu"
    """The hardware's name in messages."""
    device_type = "cpu"
    """torch's name for the device type, as autocast takes it."""
    backend = "gloo"
    """The `torch.distributed` backend of the process group."""
    compile_backend = "inductor"
    """The `torch.compile` backend under `train.compile`."""
    resource: str | None = None
    """What SLURM calls these devices, such as "gpu". With None, a job asks for none."""
    forkable = True
    """Whether a rank may be forked from a process that has imported torch, to start sooner."""
    pins_memory = False
    """Whether batches and offloaded weights are put in pinned host memory."""
    has_fused_adam = True
    """Whether torch's Adam and AdamW support `fused=True` here, which is then the default."""

    def __init__(
        self,
        devices: Count = 1,
        nodes: Count = 1,
        threads: Count | None = None,
        peak_tflops: Positive | None = None,
    ) -> None:
        """Called in the command and again on each rank, so it must not touch a device.

        `devices` counts the ranks on each of the `nodes`, and `threads` a rank's CPU threads.
        `peak_tflops` is one device's peak. A subclass adds its own keys, and passes these on by
        name.
        """
        self.devices = devices
        self.nodes = nodes
        self.threads = threads
        self.peak_tflops = peak_tflops
        self.device = _HOST  # until `setup`

    def count(self) -> int | None:
        """How many devices this machine has; None if any number of ranks can share it.

        It is called before `setup`, on each rank and in a command whose job runs on its machine.
        """
        return None

    def check(self, plan: Plan) -> None:
        """Raise `Unsupported` for a plan that no machine of this kind could run.

        It is called in the command and on each rank. The command may be on a login node, so it must
        not use a device.
        """

    def check_machine(self, dtype: torch.dtype) -> None:
        """Raise `Refusal` if this machine cannot run the job, computing in `dtype`.

        It is called before `setup`, on each rank and in a command whose job runs on its machine. An
        override should call this one, which checks the number of devices.
        """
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
        """The environment variables that each rank must set before it imports torch.

        The command stores them in the plan, so they cannot depend on the rank.
        """
        return {}

    def environment(self, place: Place) -> dict[str, str | None]:
        """The environment variables of the rank at `place`; None unsets one.

        `activate` calls it on each rank, before `setup`. An override should add to this one's
        result.
        """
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
        """Set this process up as one rank, and restore its environment afterwards.

        Each rank runs its whole job inside it. Override it for set-up that has to be undone, and
        `setup` for any other.
        """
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
        """Select this rank's device, usually by `place.device_index`, and set `self.device`.

        `activate` calls it on each rank. The environment is set, and there is no process group yet.
        """

    def favour_memory(self) -> None:
        """Tune the allocator to save memory at some cost in speed.

        Each rank calls it once, before wrapping, if an engine shards the run over several ranks.
        """

    def seed(self, seed: int) -> None:
        """Seed the device's generator. Each rank calls it before every pass, so keep it cheap."""

    def to_device(self, batch: Any) -> Any:
        """Return a micro-batch on the device. Each rank calls it before every pass.

        It calls `move` on each tensor in nested containers, and `to` on other objects that have it.
        """
        if self.device == _HOST:
            return batch

        def move_object(item: Any) -> Any:
            return item.to(self.device) if callable(getattr(item, "to", None)) else item

        return map_tensors(self.move, batch, move_object)

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy one tensor of a batch to the device. Override it to make the copy asynchronous."""
        return tensor.to(self.device)

    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        """A context that each rank enters around every forward and backward pass, unless compiled.

        `dtype` is the compute dtype. Override it to substitute kernels.
        """
        return nullcontext()

    def side_context(self) -> AbstractContextManager[Any]:
        """A context in which another thread can read the results of the work queued so far.

        That must succeed even if later work on the device hangs in a collective. Each rank creates
        one before every step, but enters it only to save a checkpoint after a failure. Override it
        if the device is asynchronous.
        """
        return nullcontext()

    def mark_step(self) -> None:
        """Run the operations that a lazy device has recorded.

        Each rank calls it after every backward pass, optimizer step and evaluation pass.
        """

    def timestamp(self) -> Any:
        """Mark the moment at which the work queued so far ends, for `seconds_between`.

        Override both if the device is asynchronous. This one must not make the host wait.
        """
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time between two timestamps. It is asked for on some logged steps only."""
        return float(end - start)

    def peak_flops(self, dtype: torch.dtype) -> float | None:
        """One device's peak FLOP/s in `dtype`, for the `mfu` metric. None if it is not known.

        Each rank calls it after `setup`. An override should let `peak_tflops` take precedence.
        """
        return self.peak_tflops and self.peak_tflops * 1e12

    def peak_memory(self) -> int:
        """The most bytes that this rank has held on its device.

        It is called for the logged metrics, and on every rank at the end of the run.
        """
        return peak_host_memory()

    def free_memory(self) -> float:
        """The bytes that this rank can still allocate on its device, or 0 if that is not known.

        It is called before a `@rollout` on sharded weights, which are gathered once if they fit.
        """
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return free_host_memory(ranks, at_peak=False) if self.device == _HOST else 0


def _export(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _default_threads(place: Place) -> int:
    for name, jobs in (("OMP_NUM_THREADS", 1), ("SLURM_CPUS_PER_TASK", place.jobs_at_once)):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]) // jobs)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // (place.local_size * place.jobs_at_once))
