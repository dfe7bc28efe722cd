_target_: their_plugins.Halving
final_ratio: 0.5
