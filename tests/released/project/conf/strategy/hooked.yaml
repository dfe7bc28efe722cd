_target_: their_plugins.Hooked
watch: builtins.abs
