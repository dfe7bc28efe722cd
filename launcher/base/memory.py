"""Measure the free CPU memory, and recognise out-of-memory errors from any device."""

import math
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Only a GPU's allocator has an exception of its own. The others raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(CUBLAS|CUDNN|CUSOLVER)_STATUS_ALLOC_FAILED|PT_DEVMEM Allocation failed"
)
_CGROUPS = Path("/sys/fs/cgroup")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def free_host_memory(processes: int, *, at_peak: bool) -> float:
    """The bytes that this process can allocate, if `processes` on this machine each take as much.

    With `at_peak`, room is left for it to return to its peak usage.
    """
    import psutil

    own = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available / processes]
    room += [limit / processes - own.rss for limit in _cgroup_limits()]
    taken = {resource.RLIMIT_AS: own.vms, resource.RLIMIT_DATA: getattr(own, "data", own.rss)}
    for kind, used in taken.items():
        limit, _ = resource.getrlimit(kind)
        room.append(math.inf if limit == resource.RLIM_INFINITY else limit - used)
    return float(min(room) - at_peak * max(0, peak_host_memory() - own.rss))


def peak_host_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _cgroup_limits() -> Iterator[int]:
    """SLURM and containers set their limit on this process's group, or on one around it."""
    memberships = Path("/proc/self/cgroup")
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # it has none, or says "max"
                yield int((_CGROUPS / controllers / folder / name).read_text())
