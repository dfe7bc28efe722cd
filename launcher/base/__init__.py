"""Helpers that every other package may import: errors, files, limits, signals and the like."""
