"""`scan` and `while_loop`, as a `Repeat` of one step. Start at `scan.py`."""
