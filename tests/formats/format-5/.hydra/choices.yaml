recipe: tangle
precision: '16'
strategy: fsdp
hardware: cpu
cluster: local
optimizer: adamw
scheduler: linear
logger: none
