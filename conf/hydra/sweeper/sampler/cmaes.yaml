_target_: optuna.samplers.CmaEsSampler
seed: null
