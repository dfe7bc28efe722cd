"""Optimizers, learning-rate schedules and weight averages, over whatever shards a strategy holds."""
