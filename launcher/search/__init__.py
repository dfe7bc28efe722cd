"""What a search takes from Optuna: its settings, its space, and the sampler that proposes trials.

`commands/search.py` runs the search, and `records/pruning.py` has the rules that end poor trials.
"""

from launcher.search.sweeper import OptunaSweeper

__all__ = ["OptunaSweeper"]
