"""Elementwise formulas over a huge array, with no temporary of its size.

An eager framework evaluates them a piece at a time. A compiler gets them whole, and
fuses them. The other operands have the array's rank, and broadcast against it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from .._base.backend import describe, framework_of, wide
from .._base.types import Array, Function
from .._rule.call import Rules
from .._rule.dispatch import rules_for

# A formula has a handful of temporaries, each a piece long. Much smaller pieces than
# this would spend their time in Python, or on an accelerator in launching kernels.
_PIECES = 128
_SMALLEST = 2**16
_SMALLEST_ON_DEVICE = 2**23


def rules_of(x: Array, op: str = "An op") -> Rules:
    """The rules of the framework of `x`, which must be a real floating array."""
    rules = (framework := framework_of(x)) and rules_for(framework)
    if not rules or not rules.backend.xp.isdtype(x.dtype, "real floating"):
        raise TypeError(
            f"{op}: `x` is {describe(x)}, but must be a torch.Tensor or a jax.Array of "
            "a real floating dtype. Convert or cast it first."
        )
    return rules


def xp_of(x: Array) -> Any:
    return rules_of(x).backend.xp


def overwrite(formula: Function, x: Array, *others: Array) -> Array:
    """`formula(x, *others)`, in the dtype of `x` and if possible in its buffer."""
    rules = rules_of(x)
    if not rules.is_writable(x, *others):
        return xp_of(x).astype(formula(x, *others), x.dtype, copy=False)
    for piece in _pieces(x):
        x[piece] = formula(x[piece], *[_cut(other, piece) for other in others])
    return x


def multiply(formula: Function, x: Array, *others: Array) -> Array:
    """`x * formula(*others)`, as `overwrite` would give it, but in one pass over `x`."""
    rules = rules_of(x)
    if not rules.is_writable(x, *others):
        return xp_of(x).astype(x * formula(*others), x.dtype, copy=False)
    for piece in _pieces(x):
        part = x[piece]
        part *= formula(*[_cut(other, piece) for other in others])
    return x


def total(formula: Function, shape: tuple[int, ...], x: Array, *others: Array) -> Array:
    """`formula(x, *others)`, summed in `wide_of(x)` over the axes where `shape` has 1."""
    rules = rules_of(x)
    xp = xp_of(x)
    dtype = wide_of(x)
    axes = tuple([axis for axis, size in enumerate(shape) if size == 1])

    def summed(*operands: Array) -> Array:
        terms = xp.astype(formula(*operands), dtype, copy=False)
        return xp.sum(terms, axis=axes, keepdims=True) if axes else terms

    if not rules.is_writable(x, *others):
        if not axes or math.prod(x.shape) <= _SMALLEST * _PIECES:
            return summed(x, *others)
        longest = max([(x.shape[axis], -axis) for axis in axes])
        return rules.sum_of_slices(summed, -longest[1], [x, *others])
    result = xp.zeros(shape, dtype=dtype, device=x.device)
    for piece in _pieces(x):
        part = _cut(result, piece)
        part += summed(x[piece], *[_cut(other, piece) for other in others])
    return result


def wide_of(x: Array) -> Any:
    """The dtype in which to compute with `x`."""
    return wide(xp_of(x), x.dtype)


def _pieces(x: Array) -> Iterator[tuple[slice, ...]]:
    """Blocks that tile `x`, cut along as few leading axes as will do."""
    shape = x.shape
    smallest = _SMALLEST if rules_of(x).is_readable(x) else _SMALLEST_ON_DEVICE
    limit = max(smallest, math.prod(shape) // _PIECES)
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
