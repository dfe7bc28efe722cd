# @package _global_
recipe:
  _target_: benchmarks.workloads.NarrowGPT
train:
  batch_size: 8
