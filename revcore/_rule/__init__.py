"""Hand-written gradients, for any framework.

Start at `rule.py`, and then read `call.py`, which is what a backend lowers.
`second.py` decides whether a second derivative may follow a forward's code.
"""
