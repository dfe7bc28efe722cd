recipe: normed
precision: '32'
strategy: ddp
hardware: cpu
cluster: local
optimizer: sgd
scheduler: cosine
logger: none
