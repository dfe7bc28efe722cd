"""`Place`: which rank a process is, as the cluster that starts it tells the worker."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One rank's position in its run and on its node, known before any process group exists.

    `Hardware.environment` and `Hardware.setup` are given it.
    """

    attempt: str
    """An id that is the same on all ranks, and new each time that the run's processes start."""
    rank: int = 0
    """The global rank."""
    size: int = 1
    """The world size."""
    local_rank: int = 0
    """The rank among this run's ranks on this node."""
    local_size: int = 1
    """How many of this run's ranks are on this node."""
    first_device: int = 0
    """The index of this run's first device: above 0 when the jobs of a sweep share a machine."""
    jobs_at_once: int = 1
    """How many jobs share this machine, and so its CPU cores."""
    is_restart: bool = False
    """Whether the ranks have been started again after a fault."""
    jobs_on_device: int = 1
    """How many jobs share this rank's device, and so its memory, under `cluster.pack`."""

    @property
    def device_index(self) -> int:
        """The index, on this node, of the device that this rank is to use."""
        return self.first_device + self.local_rank
