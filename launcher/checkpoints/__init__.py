"""One checkpoint format for every strategy and world size: docs/checkpoints.md describes it."""
