# @package _global_
recipe:
  _target_: launcher.recipes.contrastive.Contrastive
  embedding: 3
  width: 128
  temperature: 0.1

train:
  steps: 400
  batch_size: 128

optimizer:
  lr: 5.0e-3
