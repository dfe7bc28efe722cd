defaults:
  - default

strategy: ddp
accelerator: gpu
devices: 4
num_nodes: 1
precision: 16-mixed
sync_batchnorm: true
