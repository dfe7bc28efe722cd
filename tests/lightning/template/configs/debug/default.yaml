# @package _global_
task_name: debug
callbacks: null
logger: null
hydra:
  job_logging:
    root:
      level: DEBUG
trainer:
  max_epochs: 1
  detect_anomaly: true
