"""Capture a live training for a checkpoint, and restore it. `launcher.checkpoints` writes it."""
