_target_: launcher.hardware.CPU
