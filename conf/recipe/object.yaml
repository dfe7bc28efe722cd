# What launcher.run chooses when it is given a recipe object.
_target_: launcher.pickled.Pickled
file: ???
