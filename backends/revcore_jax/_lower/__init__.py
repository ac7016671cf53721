"""From the core's spans to traced nodes. Start at `lower.py`."""
