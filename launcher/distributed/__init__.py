"""Ranks, the messages between them, and the parts of tensors that each holds."""
