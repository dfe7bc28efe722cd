# @package _global_
recipe:
  _target_: benchmarks.workloads.SmallGPT
train:
  batch_size: 16
