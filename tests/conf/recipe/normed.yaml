_target_: tests.recipes.Normed
