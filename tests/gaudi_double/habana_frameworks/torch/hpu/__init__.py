def device_count():
    return 8


def max_memory_allocated():
    return 1
