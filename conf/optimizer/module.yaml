_target_: launcher.framework.ModuleOptimizer  # that of configure_optimizers()
lr: null
