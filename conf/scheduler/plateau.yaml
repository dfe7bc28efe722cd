_target_: launcher.schedules.Plateau
warmup: linear
factor: 0.5
patience: 2
threshold: 1.0e-4
final_ratio: 0.0
