"""The kinks of traced code, for `revcore._numerics.kinks`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.types import Array, Tree
from revcore._numerics.kinks import Kink

from .. import _private
from .jaxpr import TracedFunction
from .survey import may_differ
from .variables import Env

_COMPARISONS = {
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "max",
    "min",
    "abs",
    "sign",
    "clamp",
}
_CALLS = {"jit", "closed_call", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


def kinks_of(call: TracedFunction, env: Env, *args: Tree) -> list[Kink]:
    """This evaluates the call once more, and XLA merges that with the first time."""
    kinks: list[Kink] = []

    def evaluate(jaxpr: Any, constants: Sequence[Array], arguments: Any) -> Any:
        return _follow(jaxpr, [*constants, *arguments], kinks)

    has_some = any(map(_compares, _private.equations(call.jaxpr)))
    if has_some and not may_differ(call):
        own = {var: env[var] for var in call.inputs}
        own, args = jax.lax.stop_gradient((own, args))
        replace(call, evaluate=evaluate)(own, *args)
    return kinks


def _compares(equation: Any) -> bool:
    return equation.primitive.name in _COMPARISONS and jnp.issubdtype(
        equation.invars[0].aval.dtype, jnp.floating
    )


def _follow(jaxpr: Any, arguments: Sequence[Array], kinks: list[Kink]) -> list[Array]:
    values = dict(zip(_private.parameters(jaxpr), arguments, strict=True))
    parts = _private.cut(jaxpr, [[equation] for equation in jaxpr.eqns])
    for equation, part in zip(jaxpr.eqns, parts, strict=True):
        operands = [_private.value_of(v, values) for v in equation.invars]
        if _compares(equation):
            sides = operands if len(operands) > 1 else [*operands, 0]
            kinks += itertools.pairwise(sides)
        inner = _private.called(equation) if equation.primitive.name in _CALLS else []
        if len(inner) == 1 and len(_private.parameters(inner[0])) == len(operands):
            results = _follow(inner[0], operands, kinks)
            values.update(zip(equation.outvars, results, strict=True))
        elif part.outvars:
            inputs = [values[v] for v in _private.parameters(part)]
            results = _private.evaluate(part, [], inputs)
            values.update(zip(part.outvars, results, strict=True))
    return [_private.value_of(v, values) for v in jaxpr.outvars]
