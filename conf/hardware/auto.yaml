_target_: launcher.hardware.Auto
