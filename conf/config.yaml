# The keys under a group's name here exist in every option of that group. Null leaves the choice
# to the plugin. launcher/settings.py has their types.
defaults:
  - _self_
  - precision: "32"
  - strategy: ddp
  - hardware: auto
  - cluster: local
  - optimizer: adamw
  - scheduler: cosine
  - logger: none
  - recipe: char_lm
  - experiment: null
  - override hydra/launcher: cluster
  - override hydra/help: launcher

seed: 0
dry_run: false
skip_unsupported: false

train:
  steps: 300
  epochs: null
  batch_size: 32
  micro_batch_size: null
  shuffle: true
  clip_norm: 1.0
  clip_value: null
  max_skipped: 20
  log_every: 10
  eval_every: null
  workers: 0
  compile: false
  activation_checkpointing: false
  timeout: 1800

checkpoint:
  every: null
  every_minutes: 30
  keep: 2
  keep_best: true
  load: null
  init_from: null

precision:
  initial_scale: null
  growth_interval: null
  scaler:
    _target_: null
  cast_inputs: null
  half_init: null

strategy:
  stage: null
  offload: null
  config: null

hardware:
  devices: 1
  nodes: 1
  threads: null
  tf32: null

optimizer:
  lr: 1.0e-3
  elementwise: null

scheduler:
  warmup_steps: null

cluster:
  _target_: launcher.clusters.Slurm  # so that a site's file needs only its own settings
  wait: null
  parallel: null
  time: null
  partition: null
  account: null
  qos: null
  constraint: null
  reservation: null
  exclude: null
  nodelist: null
  exclusive: null
  job_name: null
  comment: null
  mail_type: null
  mail_user: null
  mem: null
  mem_per_cpu: null
  mem_per_gpu: null
  cpus_per_task: null
  gpu_type: null
  array_throttle: null
  signal_seconds: null
  max_requeues: null
  setup: null
  srun_args: null
  container: null
  python: null
  extra: {}

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
