_target_: benchmarks.workloads.WaitingMLP
seconds: 0.0
