"""The checkpoint format, which is the same for every strategy and world size.

A checkpoint is a folder with a JSON manifest and each rank's shards in safetensors files.
`store.Store` writes, opens and prunes checkpoints, and `reader.Reader` reshards on load. What goes
into one is decided in `training/checkpointing/`. docs/reference/formats.md describes the format.
"""
