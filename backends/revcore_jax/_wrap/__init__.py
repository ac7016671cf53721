"""`revcore.jax.wrap`: any function's trace, rewritten to keep less for its backward.

Start at `wrap.py`, and then read `rewrite.py`, which applies the others to a `Graph`.
"""
