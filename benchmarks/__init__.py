"""The launcher against its peers, side by side. docs/benchmarks.md has the method and figures."""
