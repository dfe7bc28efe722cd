"""Run the recipe on held-out data, and follow the monitored metric for early stopping."""
