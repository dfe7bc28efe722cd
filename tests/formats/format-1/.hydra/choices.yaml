recipe: tangle
precision: '16'
strategy: colossalai
hardware: cpu
cluster: local
optimizer: adamw
scheduler: linear
logger: none
