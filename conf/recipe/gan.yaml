# @package _global_
recipe:
  _target_: launcher.recipes.gan.Gan
  width: 128
  penalty: 10.0

train:
  steps: 3000
  batch_size: 64
  clip_norm: null
  ema: 0.995
  monitor: eval_distance

optimizer:
  lr: 2.0e-3
  betas: [0.5, 0.9]
