_target_: tests.recipes.Tangle
