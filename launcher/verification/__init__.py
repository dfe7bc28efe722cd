"""Hold a user's recipe, under each strategy and precision, to plain PyTorch."""
