app_name: launcher
header: ""
footer: ""
template: |-
  Train a PyTorch recipe under any precision, strategy and hardware, here or on SLURM.

    python -m launcher [OVERRIDES]            train; for example strategy=colossalai precision=16
    python -m launcher -m precision=32,16     sweep
    python -m launcher runs [DIR...] [key=value] [--since 7d] [--sort METRIC] [--json]
    python -m launcher status [DIR...] [--json]   DIR is a run or a sweep; by default, the latest
    python -m launcher logs [DIR] [-f] [--rank N]
    python -m launcher cancel [DIR]
    python -m launcher resume [DIR] [OVERRIDES]
    python -m launcher extend [DIR] seed=0,1,2    add values to a sweep; only new jobs run
    python -m launcher rerun [DIR] [OVERRIDES]    a new run from that one's config and code
    python -m launcher diff A B
    python -m launcher evaluate [DIR] [--checkpoint STEP|best|last|PATH] [--json] [OVERRIDES]
    python -m launcher predict [DIR] --to FILE.jsonl [--checkpoint ...] [OVERRIDES]
    python -m launcher export [DIR] --checkpoint STEP[,STEP...] --to FOLDER   several: their mean
    python -m launcher report [DIR...] [--over seed] [--watch]   write report.html and its tables
    python -m launcher verify [OVERRIDES]     does my recipe train the same under every strategy?
    python -m launcher estimate [--memory 80GB] [--json] [OVERRIDES]   will it fit? needs no GPU
    python -m launcher doctor [OVERRIDES]     does this machine, or cluster=..., work?
    python -m launcher prepare [OVERRIDES]    fetch and tokenise now
    python -m launcher init DIR               write a starter project

  Choose one option of each group, as in strategy=fsdp:

  $APP_CONFIG_GROUPS

  Override any key, as in train.steps=100:

  $CONFIG
  --hydra-help lists Hydra's own flags, such as --cfg job and --config-dir.
