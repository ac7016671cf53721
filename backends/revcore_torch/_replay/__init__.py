"""Dropping a step's residuals, and getting them back in the backward.

Start at `frame.py`, and then read `span.py` and `modes.py`.
"""
