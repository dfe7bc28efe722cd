_target_: launcher.training.framework.ModuleOptimizer  # that of configure_optimizers()
lr: null
