"""The part of the `Engine` that serves `scan` and `while_loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from revcore._base.errors import Label
from revcore._base.state import Streams
from revcore._base.types import Function, Tree

from . import _private
from ._arrays import dense, is_inexact
from ._trace import analysis
from ._trace.jaxpr import trace
from ._trace.variables import TraceScope


def as_carry(
    leaves: Sequence[Any], beside: Sequence[Any], step: Function
) -> list[Array]:
    arrays = as_outputs(leaves, ())
    types = tuple(map(jax.typeof, arrays))
    if is_stepwise() or not any(aval.weak_type for aval in types):
        return arrays
    scope = TraceScope(trial=True)
    label = Label((0,), "the body")
    slices = [_private.sliced(jax.typeof(x)) for x in beside]
    after = trace(
        scope,
        label,
        lambda step, *args: (step(*args), None),
        types,
        slices,
        holder=step,
    )[0].result
    return [
        x.astype(jnp.result_type(x, new))
        if old.weak_type and old.dtype != new.dtype
        else x
        for x, old, new in zip(arrays, types, after, strict=True)
    ]


def as_outputs(leaves: Sequence[Any], state: Sequence[Array]) -> list[Array]:
    return [x if isinstance(x, Array) else jnp.asarray(x) for x in leaves]


def is_stepwise() -> bool:
    return bool(jax.config.values["jax_disable_jit"])


def without_effects(fn: Function, state: Streams) -> Any:
    return fn()


def try_out(fn: Function, state: Streams) -> None:
    """Tracing finds the mistakes, and values are known only when the program runs."""


def zero_after(act: Callable[[], None]) -> Any:
    def call_back() -> Any:
        act()
        return np.int32(0)

    return jax.pure_callback(call_back, jax.ShapeDtypeStruct((), np.int32))


def unless_stopped(going: Array, step: Function, state: Tree) -> Tree:
    """A loop runs only while some example goes on, so a lone one need not ask."""
    if not _private.is_traced(going):
        return step(state)
    if _private.varying_axes(going):
        return _in_every_shard(going, step, state)
    return jax.lax.cond(_if_batched(going), step, lambda state: state, state)


def _in_every_shard(going: Array, step: Function, state: Tree) -> Tree:
    """A shard that skipped its step would miss the backward's sums, and all would hang."""
    closed = jax.make_jaxpr(step)(state)
    jaxpr, constants = _private.without_constants(closed)
    leaves, structure = jax.tree.flatten(state)
    new = _muted(going, jaxpr, constants, leaves)
    pairs = zip(jaxpr.outvars, jaxpr.invars[len(constants) :], new, leaves, strict=True)
    return jax.tree.unflatten(
        structure,
        (
            old if result is given else jnp.where(going, x, old)
            for result, given, x, old in pairs
        ),
    )


def _muted(going: Array, jaxpr: Any, *inputs: Sequence[Array]) -> list[Array]:
    """Run `jaxpr`, so that a stopped shard's cotangents, which may be NaN, stay in it."""

    def mute(x: Array) -> Array:
        own = is_inexact(x) and _private.varying_axes(going) <= _private.varying_axes(x)
        return jnp.where(going, x, jax.lax.stop_gradient(x)) if own else x

    def inside(*args: Any) -> tuple[list[Array], None]:
        return _muted(going, *args), None

    given = [mute(jnp.asarray(x)) for part in inputs for x in part]
    values = dict(zip(_private.parameters(jaxpr), given, strict=True))
    parts = _private.cut(jaxpr, [[equation] for equation in jaxpr.eqns])
    for equation, part in zip(jaxpr.eqns, parts, strict=True):
        operands = [analysis.value_of(v, values) for v in equation.invars]
        if analysis.has(equation, lambda e: e.primitive.name == "pvary") and (
            found := analysis.with_inner(equation, inside, operands)
        ):
            values.update(zip(equation.outvars, found[0], strict=True))
            continue
        outputs = _private.evaluate(
            part, [], [values[v] for v in _private.parameters(part)]
        )
        if equation.primitive.name == "pvary":  # Its backward is the sum.
            outputs = map(mute, outputs)
        values.update(zip(part.outvars, outputs, strict=True))
    return [analysis.value_of(v, values) for v in jaxpr.outvars]


@jax.custom_batching.custom_vmap
def _if_batched(going: Array) -> Array:
    return jnp.ones((), bool)


@_if_batched.def_vmap
def _each(size: int, batched: Tree, going: Array) -> tuple[Array, bool]:
    return going, True


def announce(tell: Callable[[int, bool], None], index: Array, state: Tree) -> Tree:
    def call_back(backward: bool, index: Array) -> None:
        jax.debug.callback(lambda index: tell(int(index), backward), index)

    def pull(index: Array, cotangents: Tree) -> Tree:
        call_back(True, index)
        return jax.tree.map(dense, cotangents)

    def tangents(
        outputs: list[Array], operands: list[Array], own: Tree, _: Tree
    ) -> Tree:
        like = {i: jax.typeof(outputs[i]) for i, t in own.items() if is_inexact(t)}
        moving = {i: own[i] for i in like}
        return _private.linear_map(lambda _, t: t, (), pull, operands[0], moving, like)

    call_back(False, index)
    return tuple(_private.derived(list(state), [index], tangents))
