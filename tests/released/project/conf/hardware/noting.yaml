_target_: their_plugins.Noting
