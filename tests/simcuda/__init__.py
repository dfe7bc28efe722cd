"""Simulated CUDA devices and NCCL for a CPU build of torch: see docs/simulated-gpus.md.

`build` makes the environment in which a process has them. There, site/sitecustomize.py loads this
package under the name `simcuda`, and calls `install` as soon as torch is imported.
"""

import os

DEFAULT_DEVICES = 8


def visible_devices() -> list[str]:
    """The machine's numbers for the GPUs that this process sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(DEFAULT_DEVICES))))
    return [number for number in visible.split(",") if number.isdigit()]


def install() -> None:
    if not (devices := visible_devices()):
        return
    from . import kernels, log, native, nccl, runtime

    native.library.install(len(devices))
    native.report_to(log.write)
    kernels.install()
    runtime.install(devices)
    nccl.install()
