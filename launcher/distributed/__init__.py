"""What strategies, the trainer and checkpoints build on: ranks, collectives and tensor shards.

Start with `World` in world.py, which has the collectives, and `Shard` in shard.py.
"""
