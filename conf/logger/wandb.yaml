_target_: launcher.loggers.WandB
project: launcher
entity: null
name: null
group: null
tags: null
mode: null
