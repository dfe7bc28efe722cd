# @package _global_
defaults:
  - override /optimizer: module
  - override /scheduler: module

recipe:
  _target_: launcher.lightning.Lightning
  _recursive_: false  # the recipe builds the module and the datamodule itself, once seeded
  module:
    _target_: null
  datamodule:
    _target_: null
  evaluate: validation
  ignore: []
  weight: null
  split_validation: false
  test: false
  trainer:
    max_steps: null
    min_epochs: null
    min_steps: null
    accumulate_grad_batches: 1
    limit_train_batches: null
    limit_val_batches: null
    limit_test_batches: null
    limit_predict_batches: null
    overfit_batches: null
    check_val_every_n_epoch: 1
    val_check_interval: null
    detect_anomaly: false

# The defaults of Lightning's Trainer.
train:
  clip_norm: null
  eval_every: epoch
