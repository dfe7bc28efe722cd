_target_: launcher.schedules.WarmupStableDecay
warmup: linear
decay_steps: null
shape: linear
final_ratio: 0.0
