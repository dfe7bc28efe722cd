# @package _global_
recipe:
  _target_: benchmarks.workloads.LargeGPT
train:
  batch_size: 2
