_target_: launcher.framework.ModuleSchedule  # that of configure_optimizers()
