"""What a run leaves on disk, and how it is shown. Nothing here imports torch."""
