"""No random state is stored: generators are seeded from where the run is, so a resume is exact."""

import hashlib
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from launcher.data.generators import OwnGenerators

_adopted: "OwnGenerators | None" = None


def adopt(generators: "OwnGenerators | None") -> None:
    """From now on, treat these as global generators, in place of any that were adopted before."""
    global _adopted
    _adopted = generators


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_host(seed: int) -> None:
    # torch.manual_seed would also visit every kind of device, at several times the cost.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 31)
    if _adopted:
        _adopted.seed(seed)


def host_state() -> Any:
    """Something that compares unequal once any global generator has been drawn from."""
    return torch.default_generator.get_state().numpy().tobytes(), state_outside_torch()


def state_outside_torch() -> Any:
    """The same for Python's, NumPy's and the adopted ones."""
    numpy_state: Any = np.random.get_state()
    adopted = _adopted and _adopted.state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], adopted
