"""Running traced nodes, and undoing them.

Start at `step.py`, and then read `modes.py`, which has the `custom_vjp`.
"""
