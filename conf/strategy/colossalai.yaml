_target_: launcher.strategies.colossalai.ColossalAI
precision_plugin:
  _target_: launcher.strategies.colossalai.ColossalAIPrecision
