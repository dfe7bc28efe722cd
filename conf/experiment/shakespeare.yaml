# @package _global_
# nanoGPT's setting for a CPU. The text is not shipped: give its path with recipe.text=FILE.
defaults:
  - override /recipe: char_lm
  - override /optimizer: adamw
  - override /scheduler: cosine

recipe:
  text: tinyshakespeare.txt
  layers: 4
  heads: 4
  width: 128
  context: 64
  dropout: 0.0
  held_out: 0.1

train:
  steps: 2000
  batch_size: 12
  clip_norm: 1.0
  eval_every: 250

optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1

scheduler:
  warmup_steps: 100
  final_ratio: 0.1
