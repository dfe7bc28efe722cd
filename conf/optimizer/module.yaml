_target_: launcher.training.framework.OwnOptimizer  # that of configure_optimizers()
lr: null
