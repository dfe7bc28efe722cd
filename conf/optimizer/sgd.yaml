_target_: torch.optim.SGD
momentum: 0.0
nesterov: false
weight_decay: 0.0
