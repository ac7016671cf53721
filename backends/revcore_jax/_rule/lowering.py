"""A rule as a `jax.custom_vjp`. This module meets the `Rules` protocol."""

from collections.abc import Sequence
from functools import partial
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import Array

from revcore._base.types import Function
from revcore._rule.call import ForwardRecord, RuleCall

from .. import _arrays as backend  # noqa: F401
from .. import _private
from .._arrays import adjoint, dense, is_inexact
from .._axes import batched_with, varying_alike
from .host import (  # noqa: F401
    constant_copy,
    float64,
    from_host,
    host_dtype,
    is_staged,
    on_host,
    pull_back,
    to_host,
    uncompiled,
)
from .second import through_backward, vetting

_SLICES = 64


@jax.tree_util.register_static
@final
class _Opaque:
    """Carries objects to the backward in the residuals' structure, by identity."""

    def __init__(self, record: ForwardRecord, needs: list[bool]) -> None:
        self.record, self.needs = record, needs


def apply(call: RuleCall, arrays: list[Array]) -> tuple[list[Array], ForwardRecord]:
    # JAX runs either `primal` or `forward` now, and may run `forward` again later.
    first: list[ForwardRecord] | None = []

    def run(values: Sequence[Any], *, primal: bool) -> Any:
        arguments = _as_arrays(values)
        outputs, kept, record = call.forward(arguments, primal=primal)
        if first is not None:
            first.append(record)
        if any(map(_private.is_traced, values)):  # Eagerly, it would copy the outputs.
            tied = batched_with(values, outputs)
            if not primal:
                kept = vetting(call, arguments, outputs, kept)
                tied = through_backward(call, record, arguments, tied, outputs, kept)
            # A residual that is an output must go on sharing its buffer.
            twins = dict(zip(map(id, outputs), tied, strict=True))
            twins |= {id(x): x for x in values}
            outputs, kept = tied, [twins.get(id(x), x) for x in kept]
        return outputs, kept, record

    @jax.custom_vjp
    def primal(*values: Array) -> Any:
        return run(values, primal=True)[0]

    def forward(*primals: Any) -> Any:
        outputs, kept, record = run([p.value for p in primals], primal=False)
        needs = [p.perturbed and is_inexact(jax.typeof(p.value)) for p in primals]
        return outputs, (kept, _Opaque(record, needs))

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Array | None, ...]:
        kept, opaque = residuals
        given = [adjoint(dense(g)) if is_inexact(g) else None for g in cotangents]
        found = call.backward(opaque.record, _as_arrays(kept), given, opaque.needs)
        return tuple(None if g is None else adjoint(g) for g in found)

    primal.defvjp(forward, backward, symbolic_zeros=True)
    # JAX then sums the cotangents of replicated arguments, as it does for its own ops.
    outputs = primal(*varying_alike(arrays))
    assert first
    record, first = first[0], None
    return _as_arrays(outputs), record


def is_writable(*arrays: Array) -> bool:
    """XLA reuses buffers by itself, and does it best for whole-array formulas."""
    return False


def sum_of_slices(fn: Function, axis: int, arrays: list[Array]) -> Any:
    """XLA for the CPU writes out all the terms of a sum before it adds them."""
    if any(jax.typeof(arrays[0]).sharding.spec[axis : axis + 1]):
        return fn(*arrays)  # A slice of a sharded axis would gather it.
    length = arrays[0].shape[axis]
    step = -(-length // _SLICES)

    def part(start: Any, size: int) -> Any:
        cut = partial(
            jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=axis
        )
        return fn(*(x if x.shape[axis] == 1 else cut(x) for x in arrays))

    def in_slices() -> Any:
        first = length % step or step
        starts = jnp.arange(first, length, step)
        return jax.lax.scan(
            lambda s, i: (s + part(i, step), None), part(0, first), starts
        )[0]

    return jax.lax.platform_dependent(cpu=in_slices, default=lambda: fn(*arrays))


def after(x: Array, earlier: Array) -> Array:
    """XLA orders work by its data alone, and drops barriers before it plans buffers."""
    return x + 0 * jnp.isnan(earlier).any().astype(x.dtype)


def is_readable(x: Array) -> bool:
    return not _private.is_traced(x) and all(d.platform == "cpu" for d in x.devices())


def may_be_differentiated(x: Array) -> bool:
    """Even a constant may become an argument of the traced code."""
    return True


def _as_arrays(values: Sequence[Any]) -> list[Array]:
    """JAX hands some constants over as Python or NumPy values."""
    return [x if isinstance(x, Array) else jnp.asarray(x) for x in values]
