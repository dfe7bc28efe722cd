"""The parts of `hf_causal_lm`. Only their config keys are public."""
