recipe: lightning
precision: '32'
strategy: ddp
hardware: cpu
cluster: local
optimizer: module
scheduler: module
logger: none
