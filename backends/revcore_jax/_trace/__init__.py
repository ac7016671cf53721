"""Tracing a user's function into a pure one that can be replayed. Start at `jaxpr.py`."""
