_target_: tests.recipes.Stochastic
