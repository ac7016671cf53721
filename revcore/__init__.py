"""Differentiate deep computations without keeping their activations.

Describe the computation as a list of steps, and run it with `forward` on PyTorch
tensors or JAX arrays. Importing this package imports neither framework.
"""

from ._combine import Combine, add, affine
from ._errors import ReconstructionError
from ._run import Result, forward, inverse, run
from ._steps import Bijection, Coupling, Layer, Rearrange, Repeat, alternate
from ._strategies import Reverse, Store

__all__ = [
    "Bijection",
    "Combine",
    "Coupling",
    "Layer",
    "Rearrange",
    "ReconstructionError",
    "Repeat",
    "Result",
    "Reverse",
    "Store",
    "add",
    "affine",
    "alternate",
    "forward",
    "inverse",
    "run",
]
