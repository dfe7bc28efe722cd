"""`doctor`'s checks of nodes, disk and network. All ranks run each, and rank 0 reports."""

import platform
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

from launcher.base.errors import some
from launcher.base.files import is_locked, locked, wait_for, write_text
from launcher.base.libraries import installed_version
from launcher.distributed.world import World
from launcher.verification.doctor.findings import CheckResult

_SECONDS_TO_APPEAR = 30
_REPEATS = 5
_SLOW_FOR_GPUS = 1e9  # bytes per second: less than 10-gigabit Ethernet carries
_FILE_SYSTEM_ADVICE = (
    "Put the runs on a file system that does, with hydra.run.dir and hydra.sweep.dir."
)


def devices(world: World) -> CheckResult:
    if world.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(world.device)
        local = f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB", str(gpu.uuid)
    else:
        local = f"{world.device.type} with {torch.get_num_threads()} thread(s)", str(world.rank)
    names, identities = zip(*world.gather(local), strict=True)
    hosts = dict.fromkeys(world.gather(socket.gethostname()))
    kinds = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    if len(set(identities)) < world.size:
        fix = "Take --gpus-per-task and --gpu-bind out of cluster.srun_args."
        return CheckResult("FAILED", f"{kinds}, and two ranks share one GPU", fix)
    return CheckResult("ok", f"{kinds}, on {some(hosts)}")


def software(world: World) -> CheckResult:
    versions: dict[str, object] = {"Python": platform.python_version(), "torch": torch.__version__}
    if world.device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions |= {"CUDA": torch.version.cuda, "NCCL": nccl, "driver": _driver()}
    versions |= {name: installed_version(name) or "absent" for name in ("deepspeed", "colossalai")}
    found = list(dict.fromkeys(world.gather(", ".join(f"{k} {v}" for k, v in versions.items()))))
    if len(found) > 1:
        fix = "Give all nodes one environment, or leave the odd ones out with cluster.exclude."
        return CheckResult("FAILED", "the nodes differ: " + "; ".join(found), fix)
    return CheckResult("ok", found[0])


def _driver() -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=20).split()[0]
    return "unknown"


def shared_folder(world: World, folder: Path) -> CheckResult:
    """Each rank writes a file, and reads that of the rank before it."""
    write_text(folder / f"written-by-{world.rank}", "")
    world.barrier()
    began = time.monotonic()
    try:
        wait_for(folder / f"written-by-{(world.rank - 1) % world.size}", _SECONDS_TO_APPEAR)
        seconds = time.monotonic() - began
    except TimeoutError:
        seconds = float("inf")
    if (longest := max(world.gather(seconds))) > _SECONDS_TO_APPEAR:
        return CheckResult(
            "FAILED", "the run's folder does not show one node's files to all", _FILE_SYSTEM_ADVICE
        )
    return CheckResult("ok", f"a rank saw another's new file within {longest:.2f} s")


def locks(world: World, folder: Path, nodes: int) -> CheckResult:
    """Rank 0 holds a lock, which every other rank must find taken."""
    path = folder / "doctor.lock"
    with locked(path, patience=10) if world.rank == 0 else nullcontext(None) as is_held:
        world.barrier()
        answers = world.gather(is_held if world.rank == 0 else is_locked(path))
    if not all(answers):
        return CheckResult(
            "FAILED",
            f"the file system does not keep locks{' across nodes' * bool(answers[0])}, so nothing "
            "keeps two jobs out of one run",
            f"{_FILE_SYSTEM_ADVICE} Or have it mounted with `flock` (Lustre), or without "
            "`nolock` (NFS).",
        )
    if nodes == 1:
        return CheckResult("ok", "on this one node; hardware.nodes=2 tests them across nodes")
    return CheckResult("ok", f"they hold across {nodes} nodes")


def all_reduce(world: World) -> CheckResult:
    if world.size == 1:
        return CheckResult("not tested", "there is one rank")
    is_cpu = world.device.type == "cpu"
    tensor = torch.ones((4 if is_cpu else 64) << 20, device=world.device)
    if not (world.sum(tensor) == world.size).all():
        return CheckResult(
            "FAILED", "the sum is wrong", "Try NCCL_P2P_DISABLE=1, and tell the site."
        )
    began = time.perf_counter()
    for _ in range(_REPEATS):
        world.sum(tensor.fill_(1))
    world.barrier()
    # What each link carries, as nccl-tests counts it.
    carried = 2 * (world.size - 1) / world.size * tensor.nbytes * _REPEATS
    rate = carried / (time.perf_counter() - began)
    detail = f"{rate / 1e9:.2f} GB/s of bus bandwidth, on {tensor.nbytes >> 20} MiB"
    if is_cpu or rate >= _SLOW_FOR_GPUS:
        return CheckResult("ok", detail)
    return CheckResult(
        "FAILED",
        f"{detail}, so the GPUs would mostly wait",
        "NCCL_DEBUG=INFO shows the network that NCCL takes. Export NCCL_SOCKET_IFNAME or "
        "NCCL_IB_HCA in cluster.setup to name the fast one.",
    )


def warning_signal(
    world: World, has_come: Callable[[], bool], deadline: float, is_late: bool
) -> CheckResult:
    while not has_come() and time.monotonic() < deadline:
        time.sleep(0.1)
    if missed := [str(rank) for rank, came in enumerate(world.gather(has_come())) if not came]:
        if is_late:
            return CheckResult(
                "not tested", "the job began so slowly that the signal may have come first"
            )
        return CheckResult(
            "FAILED",
            f"SLURM's SIGUSR2 did not reach rank {some(missed)}, so a time limit would end a job "
            "without a save",
            "A wrapper in cluster.container or cluster.python must `exec` Python or pass signals "
            "on. Until it does, lower checkpoint.every_minutes.",
        )
    return CheckResult("ok", "SLURM's warning of the time limit reached every rank")
