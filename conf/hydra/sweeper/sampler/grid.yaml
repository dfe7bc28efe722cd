_target_: optuna.samplers.GridSampler
seed: null
