_target_: tests.lightning.projects.Classifier
net:
  _target_: tests.lightning.projects.normed_network
  width: ${data.batch_size}
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.03, eps: 1.0e-3}
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  factor: 0.5
  patience: 1
  threshold: 0.2
