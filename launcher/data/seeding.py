"""Derive seeds from the position in the run, so that a resume is exact with no saved RNG state."""

import hashlib
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from launcher.data.generators import OwnGenerators

_adopted: "OwnGenerators | None" = None


def adopt(generators: "OwnGenerators | None") -> None:
    """Reseed these generators along with the global ones from now on, replacing any earlier set."""
    global _adopted
    _adopted = generators


def derive(*parts: object) -> int:
    """Hash the arguments into a 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def sample_seeds(seed: int, when: object, rows: range) -> list[int]:
    """`when` is the step, or "evaluation". NumPy takes no more than 32 bits."""
    return [derive(seed, "sample seed", when, row) >> 31 for row in rows]


def seed_host(seed: int) -> None:
    """Seed torch's CPU generator, Python's, NumPy's and the adopted ones."""
    # torch.manual_seed would also visit every kind of device, at several times the cost.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed >> 31)
    if _adopted:
        _adopted.seed(seed)


def host_state() -> Any:
    """Return a value that changes whenever a generator that `seed_host` seeds is drawn from."""
    return torch.default_generator.get_state().numpy().tobytes(), state_outside_torch()


def state_outside_torch() -> Any:
    """Like `host_state`, but without torch's global generator."""
    numpy_state: Any = np.random.get_state()
    adopted = _adopted and _adopted.state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], adopted
