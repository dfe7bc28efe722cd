# @package _global_
defaults:
  - default

trainer:
  max_epochs: 3
  limit_train_batches: 0.5
  limit_val_batches: 2
  limit_test_batches: 0.4
