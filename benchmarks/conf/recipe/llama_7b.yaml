# @package _global_
recipe:
  _target_: benchmarks.workloads.Llama7B
train:
  batch_size: 64
