"""`cluster=slurm`: submit jobs through submitit, follow them, and requeue them.

On the login node, `cluster.py` groups plans into job arrays (`submission.py`, `array.py`), with the
sbatch options of `request.py`. On the compute nodes, each task runs `task.py`, which
begins each run's `attempt.py`, and after a stop has `stopping.py` decide whether the job goes on.
"""
