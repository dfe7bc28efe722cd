defaults:
  - override /recipe: theirs
  - override /precision: careful
  - override /hardware: noting
  - override /scheduler: halving
  - override /optimizer: sgd
  - override /logger: keeping
rate: 0.1
optimizer:
  lr: ${rate}
hardware:
  devices: 2
train:
  steps: 5
  batch_size: 5
  micro_batch_size: 2
  log_every: 1
