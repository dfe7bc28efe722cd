"""The files of a run's folder, and their types.

Commands and ranks share state only through these: the `plan.Plan` says what to run, the
`record.Record` in run.json says how it is going, and metrics.jsonl has the logged values.
`settings.py` declares every config key. Importing these modules does not import torch.
"""
