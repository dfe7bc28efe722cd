_target_: my_strategy.TimedDDP
slow_seconds: 1.0
