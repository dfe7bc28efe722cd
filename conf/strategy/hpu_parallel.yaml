defaults: [ddp, _self_]
_target_: launcher.strategies.HPUParallel
find_unused_parameters: true
