_target_: launcher.precision.MixedPrecision
dtype: bfloat16
