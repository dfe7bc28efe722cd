"""A recipe's model, apart from any strategy: its blocks, initial weights and buffers."""
