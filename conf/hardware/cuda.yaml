_target_: launcher.hardware.CUDA
