_target_: launcher.training.framework.ModuleSchedule  # that of configure_optimizers()
