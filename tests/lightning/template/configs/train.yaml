# @package _global_
defaults:
  - _self_
  - data: points
  - model: classifier
  - callbacks: default
  - logger: null
  - trainer: default
  - paths: default
  - hydra: default
  - experiment: null
  - hparams_search: null
  - optional local: default
  - debug: null

task_name: train
tags: [dev]
train: true
test: true
ckpt_path: null
seed: 5
