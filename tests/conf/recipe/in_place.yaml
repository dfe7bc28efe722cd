_target_: tests.recipes.InPlace
