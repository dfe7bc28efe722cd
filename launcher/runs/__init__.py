"""What a run leaves on disk: its plan, record and metrics. Nothing here imports torch."""
