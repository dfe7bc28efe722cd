_target_: their_plugins.Averaging
label: ours
