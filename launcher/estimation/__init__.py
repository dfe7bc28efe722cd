"""The `estimate` command: a run's memory and FLOPs, without a GPU or the model's memory.

`estimate.Estimator` runs the real `TrainStep` on fake tensors (`tracing.py`), and falls back on
`formulas.py` for whatever cannot be traced. `advice.py` searches for settings that fit.
"""
