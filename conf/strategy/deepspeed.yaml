_target_: launcher.strategies.deepspeed.DeepSpeed
precision_plugin:
  _target_: launcher.strategies.deepspeed.DeepSpeedPrecision
