"""The entry points of the compiled library, csrc/library.cpp."""

import atexit
import ctypes
import os
from collections.abc import Callable


class Usage(ctypes.Structure):
    """The bytes of this process's tensors on its GPUs."""

    _fields_ = [(name, ctypes.c_int64) for name in ("held", "peak", "capacity")]


library = ctypes.CDLL(os.environ["SIMCUDA_LIBRARY"])
library.get_usage.restype = ctypes.POINTER(Usage)
usage = library.get_usage().contents


def report_to(function: Callable[[str, str], None]) -> None:
    """Have `function` told the kind and the description of each race and each wait."""
    reporter = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
    library.reporter = reporter(lambda kind, what: function(kind.decode(), what.decode()))
    library.set_reporter(library.reporter)
    atexit.register(library.set_reporter, None)  # tensors are still freed after Python has ended
