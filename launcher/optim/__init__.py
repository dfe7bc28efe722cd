"""Optimizers, learning-rate schedules and weight averages that work on a strategy's shards.

`assignment.assign` decides which optimizer gets each parameter, and `builder.OptimizerBuilder`
builds them into the `phase.Phase` objects that `TrainStep` updates.
"""
