"""Where saved arrays wait for the backward. Start at `destination.py`."""

from .destination import Destination

__all__ = ["Destination"]  # Pickles name them here.
