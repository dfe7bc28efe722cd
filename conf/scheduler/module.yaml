# The scheduler that a LightningModule's configure_optimizers() returns.
_target_: launcher.framework.ModuleSchedule
