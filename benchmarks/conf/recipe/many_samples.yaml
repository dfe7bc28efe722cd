_target_: benchmarks.workloads.ManySamples
size: ???
