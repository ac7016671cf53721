"""The current transformation, and JAX's types."""

from typing import Any

import jax

from revcore._base.types import Array

from .names import (
    JAX,
    ad,
    core,
    jax_core,
    source_core,
)

ShardingTypeError = JAX.found(lambda: source_core.ShardingTypeError)


def current_trace() -> Any:
    """An opaque token for the innermost transformation."""
    return core.get_opaque_trace_state(convention="flax")


def is_traced(x: Array) -> bool:
    return isinstance(x, jax_core.Tracer)


def under_named_axes() -> bool:
    """Whether this is inside `shard_map`, or a `vmap` with an `axis_name`."""
    return bool(core.unsafe_get_axis_names_DO_NOT_USE())


def zeros(aval: Any) -> Array:
    """Zeros of a type, with its sharding, its memory and its varying mesh axes."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        data = jax.make_jaxpr(jax.random.key_data)(aval).out_avals[0]
        return jax.random.wrap_key_data(zeros(data), dtype=aval.dtype)
    x = ad.instantiate_zeros(ad.Zero(aval))
    is_elsewhere = getattr(aval, "memory_space", None) is jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Host) if is_elsewhere else x


def as_weak_as(aval: Any, x: Array) -> Array:
    """`x`, with a weak type if `aval` has one."""
    if not aval.weak_type or jax.typeof(x).weak_type:
        return x
    how = {"new_dtype": x.dtype, "weak_type": True, "sharding": None}
    return jax.lax.convert_element_type_p.bind(x, **how)


@JAX.explained()
def varying_axes(x: Array) -> frozenset[Any]:
    """The mesh axes over which `x` differs, inside `shard_map`."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


@JAX.explained()
def cotangent_type(aval: Any) -> Any:
    return aval.to_ct_aval()


def sliced(aval: Any) -> Any:
    """The type of one slice along the first axis."""
    return core.mapped_aval(aval.shape[0], 0, aval)


def stacked(length: int, aval: Any) -> Any:
    """The type of `length` such arrays along a new first axis."""
    return core.unmapped_aval(length, 0, aval)
