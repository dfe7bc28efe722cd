_target_: launcher.training.framework.OwnSchedule  # that of configure_optimizers()
