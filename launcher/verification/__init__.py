"""The `verify` and `doctor` commands: compare the launcher's training with plain PyTorch.

`reference.py` trains the recipe in the plain loop of `plain.py`. `checks.py` runs short real jobs
under each strategy and precision, and `judgement.py` decides whether they are close enough.
"""
