"""Which samples each rank gets, as a function of the seed and the position alone."""
