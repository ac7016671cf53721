"""Threading the state of Flax modules through a trace.

Each module here is an `Adapter` of `_trace/lift.py`. Start at `nnx.py`, the simpler.
"""
