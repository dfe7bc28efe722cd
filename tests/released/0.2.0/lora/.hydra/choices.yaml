recipe: hf_causal_lm
precision: '32'
strategy: ddp
hardware: cpu
cluster: local
optimizer: adamw
scheduler: cosine
logger: none
