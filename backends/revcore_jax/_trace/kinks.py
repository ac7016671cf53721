"""The kinks of traced code, for `revcore._numerics.kinks`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.types import Array, Tree
from revcore._numerics.kinks import tally

from .. import _arrays, _private
from .._axes import varying_alike
from . import analysis
from .jaxpr import TracedFunction
from .survey import may_differ
from .variables import Env

_ROUNDINGS = {"floor", "ceil"}
_EXTREMES = {"reduce_max", "reduce_min"}
_COMPARISONS = (
    _ROUNDINGS
    | _EXTREMES
    | {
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
)
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}


def tallies_of(call: TracedFunction, env: Env, *args: Tree) -> list[Array]:
    """One or none. This evaluates the call again, which XLA merges with the first time."""
    tallies = []

    def evaluate(*args: Any) -> Any:
        results, counts = _follow(*args)
        tallies.append(counts)
        return results

    if any(map(_compares, analysis.equations(call.jaxpr))) and not may_differ(call):
        own = {var: env[var] for var in call.inputs}
        own, args = jax.lax.stop_gradient((own, args))
        replace(call, evaluate=evaluate)(own, *args)
    return tallies


def _compares(equation: Any) -> bool:
    return equation.primitive.name in _COMPARISONS and jnp.issubdtype(
        equation.invars[0].aval.dtype, jnp.floating
    )


def _follow(jaxpr: Any, *inputs: Sequence[Array]) -> tuple[list[Array], Array]:
    given = list(itertools.chain(*inputs))
    values = dict(zip(_private.parameters(jaxpr), given, strict=True))
    # The branches of a `cond` must give tallies that vary over the same mesh axes.
    counts = varying_alike([jnp.zeros(3, jnp.float32), *map(jnp.asarray, given)])[0]
    parts = _private.cut(jaxpr, [[equation] for equation in jaxpr.eqns])
    for equation, part in zip(jaxpr.eqns, parts, strict=True):
        operands = [analysis.value_of(v, values) for v in equation.invars]
        if _compares(equation):
            sides = (
                operands
                if len(operands) > 1
                else [*operands, _level(equation, *operands)]
            )
            counts += tally(_arrays, list(itertools.pairwise(sides)))
        if analysis.has(equation, _compares) and (found := _inside(equation, operands)):
            values.update(zip(equation.outvars, found[0], strict=True))
            counts += found[1]
        elif part.outvars:
            own = [values[v] for v in _private.parameters(part)]
            values.update(
                zip(part.outvars, _private.evaluate(part, [], own), strict=True)
            )
    return [analysis.value_of(v, values) for v in jaxpr.outvars], counts


def _level(equation: Any, x: Array) -> Any:
    """What an operation on one array compares its elements with."""
    if (name := equation.primitive.name) in _EXTREMES:
        extreme = equation.primitive.bind(x, **equation.params)
        return jnp.expand_dims(extreme, equation.params["axes"])
    return jnp.round(x) if name in _ROUNDINGS else 0


def _inside(equation: Any, operands: list[Array]) -> Any:
    inner = analysis.called(equation)[0]
    if equation.primitive.name in _CALLS and len(_private.parameters(inner)) == len(
        operands
    ):
        return _follow(inner, operands)
    return analysis.with_inner(equation, _follow, operands)
