"""Elementwise formulas over a huge array, with no temporary of its size.

An eager framework evaluates them a piece at a time. A compiler gets them whole, and
fuses them. The other operands have the array's rank, and broadcast against it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from revcore._base.backend import describe, framework_of
from revcore._base.types import Array, Function
from revcore._rule.call import Lowering
from revcore._rule.dispatch import lowering

# A formula has a handful of temporaries, each a piece long. Much smaller pieces than
# this would spend their time in Python.
_PIECES, _SMALLEST = 128, 2**16


def backend_of(x: Array, op: str = "An op") -> Lowering:
    """The backend of `x`, which must be a real floating array."""
    framework = framework_of(x)
    if framework is None or not lowering(framework).xp.isdtype(
        x.dtype, "real floating"
    ):
        raise TypeError(
            f"{op}: `x` is {describe(x)}, but must be a torch.Tensor or a jax.Array of "
            "a real floating dtype. Convert or cast it first."
        )
    return lowering(framework)


def overwrite(formula: Function, x: Array, *others: Array) -> Array:
    """`formula(x, *others)`, in the dtype of `x` and if possible in its buffer."""
    backend = backend_of(x)
    if not backend.is_writable(x, *others):
        return backend.xp.astype(formula(x, *others), x.dtype, copy=False)
    for piece in _pieces(x.shape):
        x[piece] = formula(x[piece], *[_cut(other, piece) for other in others])
    return x


def multiply(formula: Function, x: Array, *others: Array) -> Array:
    """`x * formula(*others)`, as `overwrite` would give it, but in one pass over `x`."""
    backend = backend_of(x)
    if not backend.is_writable(x, *others):
        return backend.xp.astype(x * formula(*others), x.dtype, copy=False)
    for piece in _pieces(x.shape):
        part = x[piece]
        part *= formula(*[_cut(other, piece) for other in others])
    return x


def total(formula: Function, shape: tuple[int, ...], x: Array, *others: Array) -> Array:
    """`formula(x, *others)`, summed in `wide(x)` over the axes where `shape` has 1."""
    backend = backend_of(x)
    xp, dtype = backend.xp, wide(x)
    axes = tuple([axis for axis, size in enumerate(shape) if size == 1])

    def summed(*operands: Array) -> Array:
        terms = xp.astype(formula(*operands), dtype, copy=False)
        return xp.sum(terms, axis=axes, keepdims=True) if axes else terms

    if not backend.is_writable(x, *others):
        if not axes or math.prod(x.shape) <= _SMALLEST * _PIECES:
            return summed(x, *others)
        longest = max([(x.shape[axis], -axis) for axis in axes])
        return backend.sum_of_slices(summed, -longest[1], [x, *others])
    result = xp.zeros(shape, dtype=dtype, device=x.device)
    for piece in _pieces(x.shape):
        part = _cut(result, piece)
        part += summed(x[piece], *[_cut(other, piece) for other in others])
    return result


def wide(x: Array) -> Any:
    """The dtype in which to compute with `x`: its own, but at least float32."""
    xp = backend_of(x).xp
    return x.dtype if x.dtype == xp.float64 else xp.float32


def _pieces(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Blocks that tile `shape`, cut along as few leading axes as will do."""
    limit = max(_SMALLEST, math.prod(shape) // _PIECES)
    cuts = []
    for axis, size in enumerate(shape):
        if math.prod(shape[axis:]) <= limit:
            break
        step = max(1, limit // math.prod(shape[axis + 1 :]))
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        if step > 1:
            break
    return itertools.product(*cuts)


def _cut(operand: Array, piece: tuple[slice, ...]) -> Array:
    sizes = zip(piece, operand.shape, strict=False)
    return operand[tuple(slice(None) if size == 1 else cut for cut, size in sizes)]
