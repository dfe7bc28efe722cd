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

# The defaults of Lightning's Trainer.
train:
  clip_norm: null
  eval_every: epoch
