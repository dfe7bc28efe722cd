_target_: launcher.schedules.Constant
warmup: linear
