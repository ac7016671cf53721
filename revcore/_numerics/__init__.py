"""The arithmetic that makes a replay exact, and that notices when it is not.

`grid.py` has the accumulators, `sketch.py` what is kept of an array, `drift.py` a
replay's error, and `guard.py` its tolerances. `fingerprint.py` and `kinks.py` judge an
inverse, with the two operations of `counting.py`.
"""
