_target_: launcher.recipes.digits.Digits
width: 32
held_out: 0.2
