"""Utilities for a recipe's model that do not depend on the strategy.

They build and initialise the model, find its blocks, manage its buffers and modes, and analyse its
autograd graph. `worker/preparation.py` applies most of them before a strategy wraps the model.
"""
