_target_: launcher.precision.MixedPrecision
dtype: float16
