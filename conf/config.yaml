defaults:
  - launcher_settings  # every key with its default, from launcher/records/settings.py
  - _self_
  - precision: "32"
  - strategy: ddp
  - hardware: auto
  - cluster: local
  - optimizer: adamw
  - scheduler: cosine
  - logger: none
  - recipe: char_lm
  - experiment: null
  - override hydra/help: launcher
  - override hydra/job_logging: rank

cluster:
  _target_: launcher.clusters.Slurm  # so that a site's file needs only its own settings

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
