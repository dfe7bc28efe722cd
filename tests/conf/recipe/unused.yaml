_target_: tests.recipes.Unused
