_target_: tests.recipes.Streamed
