"""Deterministic, resumable data loading: which samples each rank gets in each step.

The order depends only on the seed and the position in the run, not on the world size.
`opening.open_source` wraps a recipe's data in a `sources.Source`, and `loader.load` iterates over
it for training and evaluation.
"""
