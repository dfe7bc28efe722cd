_target_: launcher.precision.Precision
