"""Hardware knows its device, its backend, its memory and its step markers."""

from launcher.hardware.auto import Auto
from launcher.hardware.base import Hardware
from launcher.hardware.cpu import CPU
from launcher.hardware.cuda import CUDA
from launcher.hardware.hpu import HPU

__all__ = ["CPU", "CUDA", "HPU", "Auto", "Hardware"]
