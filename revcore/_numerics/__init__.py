"""The arithmetic that makes a replay exact, and that notices when it is not.

`grid.py` has the accumulators, `sketch.py` the measurement of a replay's error, and
`guard.py` its tolerances.
"""
