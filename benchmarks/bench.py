"""Start and measure processes.

This process imports no torch, since a child's peak memory starts at its parent's.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

ROOT = Path(__file__).resolve().parent.parent
Command = list[str]
T = TypeVar("T")


class Usage(NamedTuple):
    seconds: float
    peak_memory: int  # resident bytes of the largest process that it started
    output: str


class Process:
    def __init__(self, command: Command, folder: Path, environment: Mapping[str, str]) -> None:
        self.command = command
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`finish` closes it)
        self.began = time.perf_counter()
        self._process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=self._output, stderr=subprocess.STDOUT
        )

    def has_ended(self) -> bool:
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return os.waitid(os.P_PID, self._process.pid, flags) is not None

    def finish(self, expected: int = 0) -> Usage:
        _, status, resources = os.wait4(self._process.pid, 0)
        seconds = time.perf_counter() - self.began
        self._process.returncode = os.waitstatus_to_exitcode(status)
        with self._output as file:
            file.seek(0)
            output = file.read()
        if self._process.returncode != expected:
            raise RuntimeError(f"{' '.join(self.command)} failed:\n{output}")
        return Usage(seconds, resources.ru_maxrss * 1024, output)

    def stop(self) -> None:
        """Ask it to end, and leave its exit status for `finish`."""
        if self._process.returncode is None:
            self._process.terminate()

    def discard(self) -> None:
        """Stop it and wait for its end, whatever its exit status."""
        self.stop()
        self._process.wait()


@dataclass
class Bench:
    folder: Path
    hardware: str
    rounds: int
    environment: dict[str, str] = field(default_factory=dict)

    def launcher(self, *overrides: str) -> Command:
        options = ["--config-dir", str(ROOT / "benchmarks" / "conf"), f"hardware={self.hardware}"]
        return python("launcher", *options, *overrides)

    def peer(self, name: str, recipe: str, steps: int, precision: str = "32") -> Command:
        return python("benchmarks.peers", name, recipe, str(steps), precision, self.hardware)

    def by_hand(
        self, engine: str, recipe: str, steps: int, *options: str, ranks: int = 2
    ) -> Command:
        torchrun = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
        script = ("-m", "benchmarks.by_hand", engine, recipe, str(steps), self.hardware)
        return python(*torchrun, f"--nproc-per-node={ranks}", *script, *options)

    def has_two_devices(self) -> bool:
        count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        if self.hardware == "cpu" or int(self.run(count).output.split()[-1]) >= 2:
            return True
        print("\nA benchmark of two ranks is left out: this machine has fewer than two GPUs.")
        return False

    def on_sandbox(self, measure: Callable[["Bench"], None], gpus: int = 0) -> None:
        """Call `measure` while a private SLURM cluster is up, with so many fake GPUs a node."""
        if not shutil.which("slurmctld"):
            print("\nA SLURM benchmark is left out: tools/slurm-sandbox --help names its packages.")
            return
        sandbox, site = str(ROOT / "tools" / "slurm-sandbox"), self.folder / ".slurm"
        self.environment |= {
            "SLURM_SANDBOX_ACCOUNTING": "0",
            "SLURM_SANDBOX_GPUS": str(gpus),
            "SLURM_CONF": str(site / "etc" / "slurm.conf"),
        }
        self.run([sandbox, "up", str(site)])
        try:
            measure(self)
        finally:
            subprocess.run([sandbox, "down", site], check=True, capture_output=True)

    def start(self, command: Command, **variables: str) -> Process:
        shared = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "LAUNCHER_CACHE": str(self.folder / "cache"),
        }
        environment = {**os.environ, **shared, **self.environment, **variables}
        return Process(command, self.folder, environment)

    def run(self, command: Command, status: int = 0) -> Usage:
        return self.start(command).finish(status)


def python(module: str, *arguments: str) -> Command:
    return [sys.executable, "-m", module, *arguments]


def interleave(rounds: int, contenders: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Measure each once a round, in an order that rotates, so that drift favours nobody."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results
