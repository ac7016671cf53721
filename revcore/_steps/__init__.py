"""What the user describes: frozen values that run nothing. Start at `steps.py`."""

from .steps import Bijection, Coupling, Layer, Rearrange, Repeat, alternate

__all__ = [
    "Bijection",
    "Coupling",
    "Layer",
    "Rearrange",
    "Repeat",
    "alternate",
]  # Pickles name them here.
