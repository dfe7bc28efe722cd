"""Hardware plugins, chosen with `hardware=`: a rank's device, backend, environment and memory.

The worker activates one on each rank, and every strategy is given it. base.py says what to
override.
"""

from launcher.hardware.auto import Auto
from launcher.hardware.base import Hardware
from launcher.hardware.cpu import CPU
from launcher.hardware.cuda import CUDA
from launcher.hardware.hpu import HPU

__all__ = ["CPU", "CUDA", "HPU", "Auto", "Hardware"]
