"""Every use of torch's private names, in one package so that an upgrade of torch touches only it.

pyproject.toml has the oldest torch that they work on.
"""
