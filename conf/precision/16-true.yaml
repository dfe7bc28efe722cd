_target_: launcher.precision.HalfPrecision
dtype: float16
