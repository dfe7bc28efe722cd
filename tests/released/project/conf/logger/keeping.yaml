_target_: their_plugins.Keeping
name: seen.json
