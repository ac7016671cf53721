"""The user's steps, bound to one call and cut into spans.

Start at `steps.py`, which has the contract that every backend relies on.
"""
