"""No random state is stored: generators are seeded from where the run is, so a resume is exact."""

import hashlib
import random
from typing import Any

import numpy as np
import torch


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_host(seed: int) -> None:
    # torch.manual_seed would also visit every kind of device, at several times the cost.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 31)


def host_state() -> Any:
    """Something that compares unequal once any global generator has been drawn from."""
    numpy_state: Any = np.random.get_state()
    return (
        torch.default_generator.get_state().numpy().tobytes(),
        random.getstate(),
        numpy_state[1].tobytes(),
        numpy_state[2:],
    )
