_target_: launcher.hardware.HPU
lazy: false
