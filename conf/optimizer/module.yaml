_target_: launcher.training.guest.OwnOptimizer  # that of configure_optimizers()
lr: null
