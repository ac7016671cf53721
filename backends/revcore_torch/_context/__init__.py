"""Capturing what a step ran under, so that its replay sees the same and leaves no trace.

Start at `forward.py`. `watch.py` sees what the step's code does, and each other file keeps
one kind of state.
"""
