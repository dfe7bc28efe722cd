"""The job of `doctor`: what its ranks examine, and what they find."""
