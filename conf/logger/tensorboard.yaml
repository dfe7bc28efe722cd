_target_: launcher.loggers.TensorBoard
