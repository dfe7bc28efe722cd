# @package _global_
recipe:
  _target_: benchmarks.workloads.DeepGPT
train:
  batch_size: 16
