from launcher.hardware import HPU


class GaudiOnCPU(HPU):
    """The real plugin, with its tensors on the CPU and the recording bridge beside this file."""

    device_type = "cpu"
