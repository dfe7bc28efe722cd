"""The process of one rank. `main.py` starts it, and `session.py` builds and runs the `Trainer`."""
