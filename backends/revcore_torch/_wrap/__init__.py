"""Strategies for a model that runs its own loop. Start at `wrap.py`."""
