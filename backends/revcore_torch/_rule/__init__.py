"""Rules as autograd functions.

Start at `lowering.py`, which picks `eager.py` or `functional.py`. Both use `node.py`.
"""
