"""Choosing what to store, invert or recompute.

Start at `strategies.py`. `planner.py` serves `Budget`, from the model in `costs.py`.
"""
