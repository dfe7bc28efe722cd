# @package _global_
defaults:
  - default

trainer:
  max_epochs: 4
  overfit_batches: 2
