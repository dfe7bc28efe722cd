"""Reduce metrics over micro-batches and ranks, and write them with media and profiles."""
