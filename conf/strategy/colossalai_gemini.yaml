_target_: launcher.strategies.colossalai.Gemini
chunk_size: null
precision_plugin:
  _target_: launcher.strategies.colossalai.ColossalAIPrecision
