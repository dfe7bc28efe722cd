"""What runs on each rank. Start with loop.py, then update.py."""
