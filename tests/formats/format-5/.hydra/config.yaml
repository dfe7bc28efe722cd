seed: 0
dry_run: false
skip_unsupported: false
debug: false
train:
  steps: 9
  epochs: null
  batch_size: 7
  micro_batch_size: null
  shuffle: false
  drop_last: false
  clip_norm: 0.5
  clip_value: null
  max_skipped: 20
  sync_batch_norm: true
  exact_means: true
  allow_split_dependence: false
  log_every: 1
  eval_every: null
  monitor: eval_loss
  monitor_mode: null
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
  _target_: tests.recipes.Remembering
  poison: 2
precision:
  initial_scale: 256.0
  growth_interval: null
  scaler:
    _target_: null
  cast_inputs: null
  half_init: null
  _target_: launcher.precision.MixedPrecision
  dtype: float16
strategy:
  stage: null
  offload: null
  config: null
  tensor_parallel: null
  tensor_plan: null
  _target_: launcher.strategies.fsdp.FSDP
  hybrid: false
  reshard_after_forward: true
  precision_plugin:
    _target_: launcher.strategies.fsdp.FSDPPrecision
    param_dtype: null
    reduce_dtype: float32
    buffer_dtype: null
hardware:
  devices: 3
  nodes: 1
  threads: null
  tf32: null
  cudnn_attention: null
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
  lr: 0.02
  elementwise: null
  _target_: torch.optim.AdamW
  betas:
  - 0.9
  - 0.999
  eps: 0.01
  weight_decay: 0.1
optimizers: {}
scheduler:
  warmup_steps: 2
  _target_: launcher.schedules.Linear
  warmup: linear
  final_ratio: 0.0
logger:
  _target_: launcher.loggers.Logger
callbacks: {}
