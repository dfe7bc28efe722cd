"""Fill in `torch.cuda`, and the few other names that a CPU build has compiled out."""

import os
import socket
from types import SimpleNamespace

import torch

from .native import library, usage

MEMORY = int(os.environ.get("SIMCUDA_BYTES", 80 << 30))


def install(devices: list[str]) -> None:
    usage.capacity = MEMORY
    functions = {**_devices(devices), **_streams(), **_memory()}
    vars(torch.cuda).update(functions)
    for module in (torch.cuda.random, torch.cuda.memory):  # which have imported some by name
        vars(module).update({name: functions[name] for name in functions.keys() & vars(module)})
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing)
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage


def _nothing(*args, **kwargs) -> None:
    pass


# Devices


def index_of(device=None) -> int:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return library.get_device() if index is None or index < 0 else index


def _devices(devices: list[str]) -> dict:
    def set_device(device) -> None:
        if index_of(device) >= len(devices):
            raise RuntimeError("CUDA error: invalid device ordinal")
        library.set_device(index_of(device))

    def exchange_device(index: int) -> int:
        old = index_of() if index >= 0 else -1
        set_device(index)
        return old

    def properties(device=None) -> SimpleNamespace:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        return SimpleNamespace(
            name="NVIDIA H100 80GB HBM3 (simulated)",
            uuid=f"{node}-{devices[index_of(device)]}",
            major=9,
            minor=0,
            total_memory=MEMORY,
            multi_processor_count=132,
            is_integrated=0,
            memory_clock_rate=2619000,
            memory_bus_width=5120,
        )

    return {
        **dict.fromkeys(["init", "_lazy_init"], _nothing),
        **dict.fromkeys(["is_available", "_is_compiled", "is_initialized"], lambda: True),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda index: exchange_device(index),  # dynamo wants two
        "_initialized": True,
        "_lazy_call": lambda function, **options: function(),
        "device_count": lambda: len(devices),
        "current_device": index_of,
        "set_device": set_device,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "default_generators": tuple(map(torch.ops.simcuda.default_generator, range(len(devices)))),
    }


# Streams


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def elapsed_time(self, end):
        """The devices have no clock."""
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1.0


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(Stream.record_event(other))


def _streams() -> dict:
    def stream(device, number: int) -> Stream:
        return Stream(stream_id=number, device_index=index_of(device), device_type=1)

    def current_stream(device=None) -> Stream:
        return stream(device, torch._C._accelerator_getStream(index_of(device)).stream_id)

    def synchronize(device=None) -> None:
        torch._C._accelerator_synchronizeDevice(index_of(device))

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": current_stream,
        "default_stream": lambda device=None: stream(device, 0),
        "set_stream": lambda stream: torch._C._accelerator_setStream(stream),
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
    }


# Memory


def _memory() -> dict:
    def statistics(device=None) -> dict[str, int]:
        return {
            f"{kind}_bytes.all.{when}": size
            for kind in ("allocated", "reserved", "active")
            for when, size in (("current", usage.held), ("peak", usage.peak))
        }

    def reset_peak(device=None) -> None:
        usage.peak = usage.held

    def set_fraction(fraction: float, device=None) -> None:
        usage.capacity = int(fraction * MEMORY)

    return {
        "memory_stats": statistics,
        "reset_peak_memory_stats": reset_peak,
        "set_per_process_memory_fraction": set_fraction,
        "mem_get_info": lambda device=None: (MEMORY - usage.held, MEMORY),
        "empty_cache": _nothing,
    }


def _new_storage(cls, *args, **options):
    if (device := options.get("device")) is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize(storage, size)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        holder = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        torch.ops.simcuda.resize_storage(holder, size)
    return storage
