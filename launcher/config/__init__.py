"""From a command line to checked plans."""
