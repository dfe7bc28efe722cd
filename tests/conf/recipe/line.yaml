_target_: tests.recipes.Line
