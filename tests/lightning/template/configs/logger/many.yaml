defaults:
  - csv
  - tensorboard
  - wandb
