"""What every layer needs: types, errors, the state, and the way to a framework.

Start at `backend.py`.
"""
