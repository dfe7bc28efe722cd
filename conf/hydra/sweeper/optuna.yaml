defaults:
  - sampler: tpe
  - _self_

_target_: launcher.search.OptunaSweeper
n_trials: 20
n_jobs: null
pruner: null
reduction_factor: 3
min_evaluations: null
params: null
direction: null
storage: null
study_name: null
