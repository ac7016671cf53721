"""Loops that stay rolled.

`scan.py` has a loop's passes, and `groups.py` and `rewind.py` the one backward that visits
them in any order. `binomial_scan.py`, `stopping.py` and `repair.py` each fill its stack of
kept states in their own way.
"""
