# @package _global_
defaults:
  - override /logger: csv

tags: [points, long]
trainer:
  max_epochs: 30
  gradient_clip_val: 0.5
model:
  optimizer:
    lr: 0.1
logger:
  wandb:
    group: long
