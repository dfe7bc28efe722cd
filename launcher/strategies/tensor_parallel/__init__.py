"""Tensor parallelism for the `FSDP` strategy: splits a block's linear layers, using DTensor.

plan.py decides which layers to split, and group.py splits them. A wrong plan often still runs, so
forward_check.py and backward_check.py test it on the real model.
"""
