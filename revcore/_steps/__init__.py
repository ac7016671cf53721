"""What the user describes: frozen values that run nothing. Start at `steps.py`."""
