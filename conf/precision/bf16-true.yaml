_target_: launcher.precision.HalfPrecision
dtype: bfloat16
