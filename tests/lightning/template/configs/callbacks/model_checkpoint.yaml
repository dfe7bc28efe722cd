model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: null
  monitor: null
  save_last: true
  save_top_k: 1
  mode: min
  every_n_epochs: null
