seed: 0
dry_run: false
skip_unsupported: false
debug: false
train:
  steps: 300
  epochs: 2
  batch_size: 32
  micro_batch_size: null
  shuffle: true
  drop_last: false
  clip_norm: null
  clip_value: null
  max_skipped: 20
  log_every: 10
  eval_every: epoch
  monitor: eval_loss
  monitor_mode: min
  patience: null
  ema: null
  workers: 0
  compile: false
  activation_checkpointing: false
  timeout: 1800.0
  profile: null
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 2
  keep_best: true
  load: null
  init_from: null
  check_data: true
  export: last
  strict: true
  background: null
recipe:
  _target_: launcher.lightning.Lightning
  _recursive_: false
  module:
    _target_: pinned_lightning.Module
  datamodule:
    _target_: null
  evaluate: validation
  ignore: []
  weight: null
precision:
  initial_scale: null
  growth_interval: null
  scaler:
    _target_: null
  cast_inputs: null
  half_init: null
  _target_: launcher.precision.Precision
strategy:
  stage: null
  offload: null
  config: null
  tensor_parallel: null
  tensor_plan: null
  _target_: launcher.strategies.DDP
  find_unused_parameters: true
  static_graph: false
  bucket_cap_mb: null
  comm_hook:
    _target_: null
  comm_state:
    _target_: null
  comm_wrapper:
    _target_: null
  model_averaging_period: null
hardware:
  devices: 2
  nodes: 1
  threads: null
  tf32: null
  fast_kernels: null
  peak_tflops: null
  _target_: launcher.hardware.Auto
cluster:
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
  wait: null
  parallel: null
  _target_: launcher.clusters.Local
optimizer:
  lr: null
  elementwise: null
  _target_: launcher.training.guest.OwnOptimizer
optimizers: {}
scheduler:
  warmup_steps: null
  _target_: launcher.training.guest.OwnSchedule
logger:
  _target_: launcher.loggers.Logger
