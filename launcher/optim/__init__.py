"""Optimizers, learning-rate schedules and weight averages, over the shards that a strategy holds."""
