_target_: tests.recipes.Eventful
