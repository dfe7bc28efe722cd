# The class, and its constructor's arguments.
_target_: my_recipe.Mine
width: 64
points: 4096
