"""Check what a recipe does to its model while it runs. Start with inspector.py.

Code that is right in plain PyTorch can be silently wrong under an engine: a write to a weight may
reach only a copy, or a read may see only one shard. The launcher makes such code right where it
can, and otherwise stops the run with the cause.
"""
