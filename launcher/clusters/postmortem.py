"""Explain a rank's crash or hang from its exit status and log, where Python raised no error."""

import re
import signal
from collections import defaultdict
from collections.abc import Mapping

from launcher.base.errors import some
from launcher.distributed.faults import fault_kind
from launcher.distributed.status import Fault
from launcher.worker.watchdog import MISMATCH_ADVICE

_MAX_STACKS, _MAX_FRAMES = 4, 10
_DUMP = re.compile(
    r"(?m)^(Current thread|Thread|Stack) ?\S* ?\(most recent call first\):\n((?:  .*\n)+)"
)
_TRACEBACK = re.compile(r"(?m)^Traceback \(most recent call last\):\n((?:  .*\n)+)")
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+),? in (.*)$')
_WRAPPER_FRAMES = re.compile(
    r"torch/(nn/modules/module|_dynamo/.*|distributed/c10d_logger)\.py$|contextlib"
)
_MAIN_THREAD = re.compile(r"launcher/worker/(main|session)\.py$")
_EMERGENCY = "launcher/training/checkpointing/emergency.py"
_MISMATCH = re.compile(r"EnforceNotMet|preamble\.length|[Cc]ollective.{0,20}mismatch")
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)


def cause_of_death(rank: int, status: int, log: str) -> Fault:
    if status >= 0:
        return Fault("crashed", f"rank {rank} exited with status {status}.")
    death = f"rank {rank} was killed by {signal.Signals(-status).name}"
    if status == -signal.SIGKILL:
        return Fault(
            "killed",
            f"{death}. That often means that it ran out of memory.\nThe system's own limit gives "
            "no warning, so set a smaller train.micro_batch_size, or ask for more with "
            "cluster.mem.",
        )
    if status == -signal.SIGABRT and _MISMATCH.search(log):
        return Fault("error", f"{death}: the ranks' collectives do not match.\n{MISMATCH_ADVICE}")
    # gloo and NCCL abort when one of their own threads meets an error.
    if status == -signal.SIGABRT and (kind := fault_kind(RuntimeError(log))):
        return Fault(kind, f"{death}, after a {kind} error.")
    if -status in _CRASHES:
        return Fault(
            "crashed",
            f"{death}: native code has crashed, below the first line of its stack.\nLikely causes "
            "are an extension that was built for another torch, a weight that is used after its "
            "engine has freed it (try strategy=ddp), and a full /dev/shm under train.workers.",
        )
    return Fault("killed", f"{death}.")


def stacks(logs: Mapping[int, str]) -> str:
    """Each rank's last Python stack, innermost call first. Identical stacks are shown once."""
    ranks = defaultdict(list)
    for rank, log in logs.items():
        ranks[_last_stack(log) or "  (its log has no stack)"].append(str(rank))
    shown = list(ranks.items())[:_MAX_STACKS]
    return "\n".join(
        f"rank {some(names)}, innermost call first:\n{stack}" for stack, names in shown
    )


def _last_stack(log: str) -> str:
    """The last stack from training in a log. A traceback is preferred to a later stack dump."""
    dumps = [_FRAME.findall(match[2]) for match in _DUMP.finditer(log)]
    tracebacks = [_FRAME.findall(match[1])[::-1] for match in _TRACEBACK.finditer(log)]
    of_training = [frames for frames in dumps + tracebacks if _is_training_stack(frames)]
    frames = (of_training or dumps or tracebacks or [[]])[-1]
    kept = [frame for frame in frames if not _WRAPPER_FRAMES.search(frame[0])][:_MAX_FRAMES]
    return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in kept)


def _is_training_stack(frames: list[tuple[str, str, str]]) -> bool:
    """Whether a stack is the main thread's, and not from the emergency save after a failure."""
    is_main = any(_MAIN_THREAD.search(file) for file, _, _ in frames)
    # `guarding` surrounds all of training, so any traceback may pass through it.
    is_saving = any(file.endswith(_EMERGENCY) and name != "guarding" for file, _, name in frames)
    return is_main and not is_saving
