_target_: launcher.schedules.Cosine
warmup: linear
final_ratio: 0.0
