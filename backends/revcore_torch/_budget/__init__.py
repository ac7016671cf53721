"""Measuring steps for the planner. Start at `profiling.py`."""
