"""Tell the errors that a restart may cure from those that the recipe would raise again.

torch raises a plain `RuntimeError` for most of the former, so their texts decide.
"""

import re

_PATTERNS = {
    "device": re.compile(
        r"uncorrectable (ECC|NVLink)|CUDA error: (unspecified launch failure|unknown error"
        r"|the launch timed out|an illegal (memory access|instruction)|misaligned address"
        r"|hardware stack error|.*busy or unavailable)|(CUBLAS|CUDNN)_STATUS_(EXECUTION_FAILED"
        r"|INTERNAL_ERROR)|synStatus.*(Device|device).*(reset|Reset|acquire failed)"
    ),
    "collective": re.compile(r"gloo/transport/|Gloo connect|NCCL (error|communicator)|HCCL"),
    "killed": re.compile(r"DataLoader worker \(pid.*\) (is killed by|exited unexpectedly)"),
}
# A failed assertion in a kernel is the recipe's, though NCCL and cuBLAS then fail too.
_RECIPES_OWN = re.compile(r"device-side assert|out of memory|preamble\.length")


class PeerLost(RuntimeError):
    """Another rank has ended, or does not answer, while this one waits for it."""


def fault_kind(error: BaseException | None) -> str | None:
    """The kind of incident that an error or its cause shows, or None if the run itself is wrong."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, RuntimeError):
            if _RECIPES_OWN.search(text := str(error)):
                return None
            if kind := next((k for k, pattern in _PATTERNS.items() if pattern.search(text)), None):
                return kind
            is_of_torch = any(base.__name__ == "DistError" for base in type(error).__mro__)
            if is_of_torch or isinstance(error, PeerLost):
                return "collective"
        error = error.__cause__ or error.__context__
    return None
