recipe: tangle
precision: '32'
strategy: ddp
hardware: cpu
cluster: slurm
optimizer: sgd
scheduler: linear
logger: none
