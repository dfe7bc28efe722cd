"""Where one rank stands in its run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One rank's numbers in its run and on its machine, known before any process group exists."""

    attempt: str  # the same on all ranks, and new each time that the run starts
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    first_device: int = 0  # above 0 when the jobs of a sweep share a machine
    jobs_at_once: int = 1

    @property
    def device_index(self) -> int:
        return self.first_device + self.local_rank
