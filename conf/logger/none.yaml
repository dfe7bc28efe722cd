_target_: launcher.loggers.Logger
