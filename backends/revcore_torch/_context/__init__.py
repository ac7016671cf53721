"""Capturing what a step ran under, and restoring it for a replay.

`settings.py` has autocast and the generators, and `modules.py` the modules' state.
"""
