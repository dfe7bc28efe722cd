_target_: launcher.strategies.SingleDevice
