# @package _global_
defaults:
  - default

trainer:
  fast_dev_run: true
