# @package _global_
recipe:
  _target_: launcher.recipes.hf_grpo.GRPO
  rewards: {}  # NAME: {_target_: my_file.my_function}
  reward_weights: {}  # NAME: 0.5
  generations: 8
  sampling:
    _target_: launcher.recipes.hf.generation.Sampling
    max_tokens: 256
    temperature: 1.0
    top_k: null
    top_p: 1.0
  updates: 1
  beta: 0.0
  epsilon: 0.2
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: null
  revisions: ${hub_revisions:${.model},${.data},${.eval_data}}
  context: 1024
  held_out: 0.1
  eval_examples: 32
  eval_data: null
  subset: null
  split: train
  eval_split: null
  columns:
    prompt: null
    system: null
  chat_template: null
  long: refuse
  packing: false
  freeze: null
  lora:
    _target_: launcher.recipes.hf.lora.Lora
    rank: null
    alpha: null
    dropout: 0.0
    targets: all-linear
    merge: false
    train_added_tokens: true

# The rate suits training all the weights. LoRA needs one that is 10 to 100 times as high.
optimizer:
  lr: 1.0e-6
train:
  batch_size: 4  # prompts, each with its group of completions
  monitor: eval_reward
