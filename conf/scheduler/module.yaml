_target_: launcher.training.guest.OwnSchedule  # that of configure_optimizers()
