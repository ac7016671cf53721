"""From JAX to NumPy and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from revcore._base.state import Spec
from revcore._rule import errors

from .. import _private
from .._arrays import adjoint
from .._axes import varying_alike


def to_host(x: Array) -> Any:
    return np.array(x, _for_numpy(x.dtype))


def from_host(x: Any, like: Array) -> Array:
    devices = like.devices() if like.committed else ()
    return jnp.array(x, device=next(iter(devices)) if len(devices) == 1 else None)


def host_dtype(dtype: Any) -> Any:
    return _for_numpy(jax.dtypes.canonicalize_dtype(dtype))


def on_host(
    fn: Callable[..., list[Any]], like: list[Spec], arrays: list[Array]
) -> list[Array]:
    def callback(*arrays: Array) -> list[Any]:
        return fn(*map(to_host, arrays))

    if not is_staged(arrays):  # Errors then arrive as they were raised.
        return [from_host(y, arrays[-1]) for y in callback(*arrays)]
    types = [jax.ShapeDtypeStruct(*spec) for spec in like]

    @jax.custom_jvp
    def staged(*arrays: Array) -> Any:
        return jax.pure_callback(callback, types, *arrays, vmap_method="sequential")

    @staged.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise errors.host_differentiated()

    # Under `shard_map`, JAX takes a callback's results to be the same on every device.
    return varying_alike([*staged(*arrays), *arrays])[: len(like)]


def is_staged(arrays: list[Array]) -> bool:
    return any(map(_private.is_traced, arrays))


def uncompiled(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def constant_copy(x: Array) -> Array:
    """No JAX array can be written."""
    return x


def float64() -> AbstractContextManager[object]:
    return jax.enable_x64(True)  # type: ignore[no-any-return]


def pull_back(
    fn: Callable[..., list[Array]], arrays: list[Array], cotangents: list[Array]
) -> list[Array]:
    _, pull = jax.vjp(fn, *arrays)
    return list(map(adjoint, pull(list(map(adjoint, cotangents)))))


def _for_numpy(dtype: Any) -> Any:
    """NumPy and SciPy do not compute in bfloat16 or the 8-bit floats."""
    foreign = jnp.issubdtype(dtype, jnp.floating) and not np.issubdtype(
        dtype, np.floating
    )
    return np.dtype("float32" if foreign else dtype)
