# The optimizer that a LightningModule's configure_optimizers() returns.
_target_: launcher.framework.ModuleOptimizer
lr: null
