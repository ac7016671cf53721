"""`scan` and `while_loop`, whose unit of work is a group of passes. Start at `loop.py`."""
