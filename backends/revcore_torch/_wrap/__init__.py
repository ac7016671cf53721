"""Strategies for a model that runs its own loop. Start at `wrap.py`.

`find.py` picks the modules and `classes.py` takes their calls. `forward.py` follows one
forward, in which each `layer_call.py` joins a `run.py`.
"""
