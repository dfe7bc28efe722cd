_target_: their_plugins.Careful
initial_scale: 64
scaler: {_target_: their_plugins.Steady}
