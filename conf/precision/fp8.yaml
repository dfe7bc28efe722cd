_target_: launcher.precision.Float8Precision
emulate: false
