_target_: launcher.optimizers.Muon
weight_decay: 0.01
momentum: 0.95
nesterov: true
ns_steps: 5
adjust_lr_fn: match_rms_adamw
# These are for AdamW, which steps every parameter except the blocks' matrices.
betas: [0.9, 0.999]
eps: 1.0e-8
