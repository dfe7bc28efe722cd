recipe: tangle
precision: '16'
strategy: ddp
hardware: cpu
cluster: local
optimizer: adamw
scheduler: linear
logger: none
