"""Differentiate deep computations without keeping their activations.

Describe the computation as a list of steps, and run it with `forward` on PyTorch
tensors or JAX arrays. Importing this package imports neither framework.
"""

import importlib as _importlib

from . import blocks, ops
from ._base.errors import ReconstructionError
from ._check import check
from ._chunked import chunked
from ._loops.scan import scan
from ._loops.while_loop import while_loop
from ._plan import plan
from ._rule.host_rule import HostRule
from ._rule.rule import Rule
from ._run import Result, forward, inverse, run
from ._steps.combine import Combine, add, affine
from ._steps.steps import Bijection, Coupling, Layer, Rearrange, Repeat, alternate
from ._strategies.strategies import Budget, Checkpoint, Reverse, Store
from ._tape import Tape, record

__all__ = [
    "Bijection",
    "Budget",
    "Checkpoint",
    "Combine",
    "Coupling",
    "HostRule",
    "Layer",
    "Rearrange",
    "ReconstructionError",
    "Repeat",
    "Result",
    "Reverse",
    "Rule",
    "Store",
    "Tape",
    "add",
    "affine",
    "alternate",
    "blocks",
    "check",
    "chunked",
    "forward",
    "inverse",
    "ops",
    "plan",
    "record",
    "run",
    "scan",
    "while_loop",
]


def __getattr__(name: str) -> object:
    """`revcore.torch`, `revcore.jax` and `revcore.flax`, imported when first asked for."""
    if name in ("torch", "jax", "flax"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
