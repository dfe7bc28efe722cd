_target_: launcher.schedules.Linear
warmup: linear
final_ratio: 0.0
