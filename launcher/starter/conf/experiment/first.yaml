# A saved set of overrides. What is typed on the command line still wins.
defaults:
  - override /recipe: mine

train:
  steps: 400
  batch_size: 64
  eval_every: 100

optimizer:
  lr: 1.0e-2
