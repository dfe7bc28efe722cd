# @package _global_
recipe:
  _target_: launcher.recipes.hf_causal_lm.CausalLM
  model: distilbert/distilgpt2
  data: null  # the documentation that ships inside Python
  context: 128
  held_out: 0.1
  eval_examples: 256

# The general defaults suit training from scratch, and would wreck pretrained weights.
optimizer:
  lr: 5.0e-5
train:
  batch_size: 8
