_target_: tests.recipes.Stack
