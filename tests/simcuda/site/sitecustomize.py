"""With this folder on PYTHONPATH, every process that imports torch gets the simulated GPUs."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def install_gpus(torch):
    # By its path, since the name `tests` may be taken in the folder that a command runs in.
    path = Path(__file__).parents[1] / "__init__.py"
    spec = importlib.util.spec_from_file_location("simcuda", path)
    simcuda = sys.modules["simcuda"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(simcuda)
    simcuda.install()


def compile_without_triton(cuda):
    cuda.CUDA.compile_backend = "aot_eager"


def accept_any_bandwidth(machine):
    machine._SLOW_FOR_GPUS = 0


# The last two make up for what a simulated GPU lacks. Nothing else of the launcher's is changed.
AFTER_IMPORT = {
    "torch": install_gpus,
    "launcher.hardware.cuda": compile_without_triton,
    "launcher.verification.doctor.machine": accept_any_bandwidth,
}


class Finder:
    """Finds those modules as Python would, and has their functions called once they have run."""

    def find_spec(self, name, path, target=None):
        spec = name in AFTER_IMPORT and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            AFTER_IMPORT[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
