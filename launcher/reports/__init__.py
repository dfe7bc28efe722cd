"""Show runs to the user: the live progress display, summary tables and report.html.

Commands and clusters call these modules, which read only the run folders and never import torch.
"""
