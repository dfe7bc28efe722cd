_target_: benchmarks.workloads.TinyMLP
