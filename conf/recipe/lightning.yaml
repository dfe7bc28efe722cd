# @package _global_
defaults:
  - override /optimizer: module
  - override /scheduler: module

recipe:
  _target_: launcher.lightning.Lightning
  _recursive_: false  # the recipe builds the two itself, under the seed
  module:
    _target_: null
  datamodule:
    _target_: null
  evaluate: validation
  ignore: []
  weight: null
  split_validation: false

# As Lightning's Trainer does.
train:
  clip_norm: null
  eval_every: epoch
