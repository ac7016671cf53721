"""Scaling part of a huge array in place."""

import math
from numbers import Real
from typing import Any

from .._base.backend import describe, framework_of
from .._base.types import Array, Tree
from .._rule.rule import Rule
from ._pieces import multiply, rules_of, total, wide_of, xp_of


def scale_where(x: Array, condition: Array, factor: Array | float) -> Array:
    """`where(condition, factor * x, x)`, written over `x`.

    Neither pass allocates anything near the size of `x`. Only `condition` and `factor`
    are kept, unless `factor` needs a gradient. Then the output is kept too, and divided
    to recover `x`, so that gradient is NaN for a factor of zero, or one so small that
    the output underflows.

    Args:
        x: A floating array. On Torch it is overwritten, so it must not be a leaf.
        condition: A boolean array that broadcasts to the shape of `x`.
        factor: A number, or a floating array that broadcasts to the shape of `x`.
    """
    rules = rules_of(x, "scale_where")
    condition = _aligned("condition", condition, x, "bool")
    if isinstance(factor, (int, float, Real)):
        return _RULE(x, condition, float(factor), learned=False)
    factor = _aligned("factor", factor, x, "real floating")
    return _RULE(x, condition, factor, learned=rules.may_be_differentiated(factor))


def _aligned(name: str, operand: Any, x: Array, kind: str) -> Array:
    """`operand` with the rank of `x`."""
    xp = xp_of(x)
    framework = framework_of(x)
    if framework_of(operand) != framework or not xp.isdtype(operand.dtype, kind):
        raise TypeError(
            f"scale_where: `{name}` is {describe(operand)}, but must be a {kind} "
            f"{framework} array. Convert or cast it first."
        )
    shape = (1,) * (x.ndim - operand.ndim) + tuple(operand.shape)
    if len(shape) > x.ndim or any(
        size != 1 and size != full for size, full in zip(shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"scale_where: `{name}` has shape {tuple(operand.shape)}, which does not "
            f"broadcast to {tuple(x.shape)}, the shape of `x`. Insert axes of length 1."
        )
    return xp.reshape(operand, shape)


def _scaled(x: Array, condition: Array, factor: Any) -> Array:
    xp = xp_of(x)
    dtype = wide_of(x)
    if not isinstance(factor, float):
        return multiply(lambda c, f: xp.where(c, f, 1.0), x, condition, factor)
    return multiply(
        lambda c: xp.where(c, xp.full_like(c, factor, dtype=dtype), 1.0), x, condition
    )


def _scale_where(
    x: Array, condition: Array, factor: Any, *, learned: bool
) -> tuple[Array, Tree]:
    y = _scaled(x, condition, factor)
    return y, (condition, factor, y if learned else None)


def _backward(residuals: Tree, cotangent: Array, needs: Tree) -> Tree:
    condition, factor, y = residuals
    d_x = d_factor = None
    if needs[2]:
        xp = xp_of(y)
        dtype = wide_of(y)
        # Below this, an `x` of order one keeps under half of its digits in `y`.
        limits = xp.finfo(y.dtype)
        least = float(limits.smallest_normal) * float(limits.eps) ** 0.5
        divisor = xp.where(xp.abs(factor) < least, math.nan, factor)

        def term(g: Array, y: Array, c: Array, f: Array) -> Array:
            x = xp.astype(y, dtype, copy=False) / xp.where(c, f, 1.0)
            return xp.where(c, g * x, 0.0)

        d_factor = total(term, tuple(factor.shape), cotangent, y, condition, divisor)
        d_factor = xp.astype(d_factor, factor.dtype)
        # The sum reads the cotangent, so it must end before that is overwritten.
        factor = rules_of(y).after(factor, d_factor)
    if needs[0]:
        d_x = _scaled(cotangent, condition, factor)
    return d_x, None, d_factor


_RULE = Rule(_scale_where, _backward, overwrites=[0])
