"""Check the versions of optional libraries, and import torch so that ranks can still be forked."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from launcher.base.errors import Refusal


@cache
def installed_version(distribution: str) -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def require(
    who: str, distribution: str, versions: str = "", error: type[Refusal] = Refusal
) -> None:
    """Refuse unless a library is installed in a suitable version. It is not imported."""
    from packaging.specifiers import SpecifierSet

    version = installed_version(distribution)
    if version is None or not SpecifierSet(versions).contains(version, prereleases=True):
        state = f"{version} is installed" if version else "it is not installed"
        raise error(
            f"{who} needs {distribution}{versions}, and {state}.\n"
            f"Run: pip install '{distribution}{versions}'"
        )


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector during large imports, and freeze the objects that they create.

    It would otherwise take a fifth of their time, and in a forked child it would copy every page
    that is shared with the parent.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def import_torch() -> None:
    """Import torch in such a way that this process can still be forked."""
    # Asking the CUDA runtime whether there is a GPU would leave it broken in every child.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with importing():
        torch = importlib.import_module("torch")
        importlib.import_module("torch._dynamo")  # building any optimizer imports it
    # A child hangs in OpenMP if its parent has started the thread pool, as user code might.
    torch.set_num_threads(1)
