"""Turn a command line into checked plans, one for each job.

1. `compose.py` has Hydra compose a config from the YAML files and the overrides.
2. `resolving.py` resolves its interpolations into plain data. `resumption.py` and
   `continuation.py` start from a stored run's config instead.
3. `planning.py` validates that data and makes a `Plan`, and `plugin_checks.py` tries the plugins.
"""
