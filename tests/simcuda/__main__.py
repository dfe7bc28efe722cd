"""Usage: python -m tests.simcuda COMMAND...

Run a command, and all that it starts, with simulated GPUs.
"""

import os
import sys

from .build import Unavailable, environment

if __name__ == "__main__":
    if not (command := sys.argv[1:]) or command[0].startswith("-"):
        sys.exit(__doc__)
    try:
        os.execvpe(command[0], command, environment(os.environ))
    except (Unavailable, OSError) as error:
        sys.exit(f"error: {command[0]} cannot be run on simulated GPUs: {error}")
