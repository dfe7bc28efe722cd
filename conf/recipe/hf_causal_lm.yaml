# @package _global_
recipe:
  _target_: launcher.recipes.hf_causal_lm.CausalLM
  model: distilbert/distilgpt2
  data: null  # null trains on the documentation that ships inside Python
  sources: {}  # in place of data: NAME: {data: FILES, weight: 0.5}
  token_dtype: null
  from_scratch: false
  revisions: ${hub_revisions:[${.model},${.teacher}],${.data},${.eval_data},${.sources}}
  context: 128
  held_out: 0.1
  held_out_by_file: true
  eval_examples: auto
  eval_data: null
  subset: null
  split: train
  eval_split: null
  columns:
    text: null
    prompt: null
    completion: null
    messages: null
    instruction: null
    input: null
    output: null
    system: null
    input_ids: null
  chat_template: null
  long: refuse
  packing: false
  freeze: null
  teacher: null
  distillation:
    _target_: launcher.recipes.hf.teacher.Distillation
    weight: 1.0
    temperature: 1.0
    dtype: float32
  lora:
    _target_: launcher.recipes.hf.lora.Lora
    rank: null
    alpha: null
    dropout: 0.0
    targets: all-linear
    merge: false
    train_added_tokens: true

# The general defaults suit training from scratch, and would wreck pretrained weights.
optimizer:
  lr: 5.0e-5
train:
  batch_size: 8
