"""Optimizers, learning-rate schedules and weight averages, over a strategy's shards."""
