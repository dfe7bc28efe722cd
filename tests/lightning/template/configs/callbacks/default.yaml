defaults:
  - model_checkpoint
  - _self_

model_checkpoint:
  dirpath: ${paths.output_dir}/checkpoints
  monitor: val/loss
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss
  patience: 2
summary:
  _target_: lightning.pytorch.callbacks.RichModelSummary
  max_depth: -1
bar:
  _target_: lightning.pytorch.callbacks.RichProgressBar
smoothing:
  _target_: tests.lightning.projects.Smoothing
  epochs: ${trainer.max_epochs}
watcher:
  _target_: tests.lightning.projects.Watcher
  folder: ${paths.output_dir}
