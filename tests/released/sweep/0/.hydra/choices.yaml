recipe: eventful
precision: '32'
strategy: ddp
hardware: cpu
cluster: local
optimizer: sgd
scheduler: linear
logger: none
