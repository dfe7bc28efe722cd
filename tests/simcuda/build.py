"""Compile the simulator once, and give the environment in which a process loads it."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

TORCH = "2.13"  # the simulator implements private interfaces, which change with each release
HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "simcuda"


class Unavailable(Exception):
    """The simulator cannot be built here. The message says why."""


def environment(base: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(HERE / "site"), base.get("PYTHONPATH")]))
    return {**base, "PYTHONPATH": path, "SIMCUDA_LIBRARY": str(library())}


@cache
def library() -> Path:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    about = runpy.run_path(str(torch / "version.py"))
    if about["cuda"] or about.get("hip") or not about["__version__"].startswith(f"{TORCH}."):
        raise Unavailable(
            f"the simulator needs a CPU build of torch {TORCH}, and this is {about['__version__']}."
        )
    sources = [*sorted((HERE / "csrc").iterdir()), torch / "version.py"]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    path = BUILT / f"{digest[:16]}.so"
    BUILT.mkdir(parents=True, exist_ok=True)
    with (BUILT / "lock").open("w") as lock:  # pytest's workers all ask at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(torch, unfinished := path.with_suffix(".unfinished"))
            unfinished.rename(path)
    return path


def _compile(torch: Path, output: Path) -> None:
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise Unavailable(f"the simulator needs a C++20 compiler, and {compiler} is not installed.")
    command = [compiler, "-std=c++20", "-O1", "-shared", "-fPIC", HERE / "csrc" / "library.cpp"]
    command += ["-isystem", torch / "include", "-L", torch / "lib", "-lc10", "-ltorch_cpu"]
    done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{compiler} cannot compile the simulator:\n{done.stderr[-4000:]}")
