"""Watch what a recipe does to its model, and make it right or name it. Start with inspector.py."""
