"""How runs are shown: the live display, tables and report.html. Nothing here imports torch."""
