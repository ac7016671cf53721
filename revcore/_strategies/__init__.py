"""Choosing what to store, invert or recompute.

Start at `strategies.py`. `planner.py` serves `Budget`, from the model in `costs.py`.
"""

from .strategies import Budget, Checkpoint, Reverse, Store

__all__ = ["Budget", "Checkpoint", "Reverse", "Store"]  # Pickles name them here.
