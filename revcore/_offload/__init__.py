"""Where saved arrays wait for the backward. Start at `destination.py`."""
