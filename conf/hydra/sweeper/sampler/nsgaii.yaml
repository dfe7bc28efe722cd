_target_: optuna.samplers.NSGAIISampler
seed: null
population_size: 50
