_target_: launcher.loggers.WandB
project: null  # $WANDB_PROJECT, or else "launcher"
entity: null
name: null
group: null
tags: null
mode: null
