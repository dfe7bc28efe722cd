_target_: benchmarks.workloads.MixedShards
folder: ???
