"""The training algorithm. `trainer.py` decides when things happen, `step.py` has the arithmetic
of a step, and `runner.py` calls the recipe. `launcher.worker` builds all three.
"""
