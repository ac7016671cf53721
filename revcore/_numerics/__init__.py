"""The arithmetic that makes a replay exact, and that notices when it is not.

`grid.py` has the accumulators, and `guard.py` the sketches and their tolerances.
"""
