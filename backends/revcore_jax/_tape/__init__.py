"""A backward that runs later. Start at `recording.py`."""
