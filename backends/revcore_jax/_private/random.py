"""How JAX draws random bits, so that a part of an array can be drawn alone."""

from typing import Any

import jax
import jax.numpy as jnp

from revcore._base.types import Array

from .names import (
    JAX,
    prng,
)


@JAX.explained()
def hashes_positions(equation: Any) -> bool:
    """Whether each element of this `random_bits` is a hash of a key and its flat index."""
    is_threefry = str(equation.invars[0].aval.dtype) == "key<fry>"
    with equation.ctx.manager:
        return is_threefry and bool(jax.threefry_partitionable.value)


def bits_at(keys: Array, positions: Array, dtype: Any) -> Array:
    """What each key then draws at these flat indices, which are below 2^32."""
    data = jax.random.key_data(keys).reshape(*keys.shape, *[1] * positions.ndim, 2)
    words = data[..., 0], data[..., 1], jnp.zeros_like(positions), positions
    high, low = prng.threefry2x32_p.bind(*jnp.broadcast_arrays(*words))
    if dtype.itemsize == 8:
        return high.astype(dtype) << 32 | low.astype(dtype)
    return (high ^ low).astype(dtype)
