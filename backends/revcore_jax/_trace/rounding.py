"""Evaluating a branch so that differentiating it does not change its value's bits.

How XLA rounds a chain of elementwise operations depends on who else reads its
intermediates: `a / sqrt(b)` becomes `a * rsqrt(b)`, and `a * b + c` one fused
operation, only if nobody does. In a replay the backward reads them, so the value would
differ from the forward's in its last bits, and subtracting it would not be exact.

So each run of cheap operations goes under `jax.checkpoint`. The chain then has the same
readers in both passes, and the backward works out what it needs from a copy of its own.
Products, convolutions and all else that is costly or has effects is not repeated.

Their results do gain a reader, and XLA:GPU folds a bias or an activation into cuBLAS or
cuDNN only where there is none. So each ends in a barrier, and neither pass folds them.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from revcore._base.types import Array

from .. import _private
from .._fences import barrier
from . import analysis
from .primitives import ELEMENTWISE

_PRODUCTS = "dot_general", "conv_general_dilated"
_CHEAP = ELEMENTWISE.union(
    """
    argmax argmin broadcast_in_dim concatenate dynamic_slice iota pad reduce_and reduce_max
    reduce_min reduce_or reduce_sum reshape rev slice split squeeze stack transpose unstack
    """.split()
)


def evaluate(jaxpr: Any, constants: Sequence[Array], arguments: Sequence[Array]) -> Any:
    """`_private.evaluate`, with the same bits whether or not it is differentiated."""
    values = dict(
        zip(_private.parameters(jaxpr), [*constants, *arguments], strict=True)
    )
    groups = [
        group
        for cheap, run in itertools.groupby(jaxpr.eqns, _is_cheap)
        for group in ([list(run)] if cheap else [[equation] for equation in run])
    ]
    for group, part in zip(groups, _private.cut(jaxpr, groups), strict=True):
        inputs = [values[v] for v in _private.parameters(part)]
        if _is_cheap(group[0]):
            outputs = jax.checkpoint(partial(_private.evaluate, part, []))(inputs)
        elif inner := analysis.inlinable(group[0]):
            operands = [analysis.value_of(v, values) for v in group[0].invars]
            values.update(
                zip(group[0].outvars, evaluate(*inner, operands), strict=True)
            )
            continue
        else:
            outputs = _private.evaluate(part, [], inputs)
            if group[0].primitive.name in _PRODUCTS:
                outputs = barrier(outputs)
        values.update(zip(part.outvars, outputs, strict=True))
    return [analysis.value_of(v, values) for v in jaxpr.outvars]


def _is_cheap(equation: Any) -> bool:
    if equation.primitive.name in ("jit", "custom_jvp_call"):
        inner = analysis.called(equation)
        return all(_is_cheap(one) for jaxpr in inner for one in jaxpr.eqns)
    return equation.primitive.name in _CHEAP
