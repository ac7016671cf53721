"""The axes of `vmap`, of `shard_map` and of a mesh."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as xp
import jax.scipy.linalg
from jax import Array

from revcore._base.types import Function, Tree

from . import _private
from ._arrays import is_inexact


def batched_with(inputs: Tree, outputs: Tree) -> Tree:
    """`outputs`, each batched by `vmap` if any of `inputs` is. XLA folds this away.

    A batched `custom_vjp` hands an unbatched output's cotangent to every example, and
    then adds up what they return, which would count it many times.
    https://github.com/jax-ml/jax/blob/jax-v0.10.2/jax/_src/interpreters/batching.py#L301
    """
    never = _private.never(*jax.tree.leaves(inputs))
    return jax.tree.map(
        lambda x: xp.where(never, x, x) if is_inexact(x) else x, outputs
    )


def batched_as(fn: Function, inputs: tuple[Tree, ...], outputs: Tree) -> Any:
    """Undo `batched_with`, for the outputs that would not be batched in `fn(*inputs)`."""
    given, structure = jax.tree.flatten(inputs)
    if not any(map(_private.is_traced, given)):
        return outputs
    leaves, rebuilt = jax.tree.flatten(outputs)

    def flat(given: list[Array]) -> list[Array]:
        return jax.tree.leaves(fn(*jax.tree.unflatten(structure, given)))

    return jax.tree.unflatten(rebuilt, _private.batched_as(flat, given, leaves))


def anywhere(flags: Sequence[Array]) -> Array:
    """Whether any is true, in any example of a `vmap` and any shard of a `shard_map`."""
    flag = _in_any_example(functools.reduce(xp.logical_or, flags, xp.zeros((), bool)))
    if axes := tuple(_private.varying_axes(flag)):
        return cast(Array, jax.lax.pmax(flag.astype(xp.int32), axes) > 0)
    return cast(Array, flag)


@jax.custom_batching.custom_vmap
def _in_any_example(flag: Array) -> Array:
    return flag


@_in_any_example.def_vmap
def _over_examples(size: int, batched: Tree, flags: Array) -> tuple[Array, bool]:
    return _in_any_example(xp.any(flags)), False


def varying_alike(arrays: list[Array]) -> list[Array]:
    """Each array, marked as varying over every `shard_map` axis that any of them does."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*axes)
    return [
        jax.lax.pcast(x, tuple(union - own), to="varying") if union - own else x
        for x, own in zip(arrays, axes, strict=True)
    ]


def mesh_axes(x: Array, axis: int) -> Any:
    """Those of an explicit mesh over which an axis of `x` is sharded, or `None`."""
    return jax.typeof(x).sharding.spec[axis]


def sharded_over(axes: Any, x: Array, axis: int) -> Array:
    """`x`, with one axis sharded over these `mesh_axes` if they divide it, or over none."""
    sharding = jax.typeof(x).sharding
    names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
    spec = list(sharding.spec)
    divides = (
        x.shape[axis] % math.prod(sharding.mesh.shape[name] for name in names) == 0
    )
    spec[axis] = (
        axes
        if divides and axes not in spec[: axis % x.ndim] + spec[axis % x.ndim + 1 :]
        else None
    )
    if spec == list(sharding.spec):
        return x
    return cast(Array, jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec))))
