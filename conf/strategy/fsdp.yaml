_target_: launcher.strategies.fsdp.FSDP
hybrid: false
reshard_after_forward: true
precision_plugin:
  _target_: launcher.strategies.fsdp.FSDPPrecision
  param_dtype: null
  reduce_dtype: float32
  buffer_dtype: null
