# @package _global_
recipe:
  _target_: benchmarks.workloads.Masked
train:
  batch_size: 16
