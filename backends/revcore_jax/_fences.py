"""Keeping XLA from fusing, merging or reordering work."""

import functools
from typing import Any, cast

import jax
import jax.numpy as xp
import jax.scipy.linalg
from jax import Array

from revcore._base.types import Function, Tree
from revcore._numerics.grid import Accumulator, Grid, Planes, read

from . import _private
from ._arrays import attach, flatten


def barrier(tree: Tree) -> Tree:
    """Keep XLA from moving or fusing work across this point."""
    leaves, rebuild = flatten(tree)
    # Under `shard_map`, a barrier would make all its operands vary if one does.
    groups: dict[Any, dict[int, Array]] = {}
    for i, x in enumerate(leaves):
        if x.dtype != jax.dtypes.float0:
            groups.setdefault(_private.varying_axes(x), {})[i] = x
    for group in groups.values():
        for i, x in jax.lax.optimization_barrier(group).items():
            leaves[i] = x
    return rebuild(leaves)


def fenced(fn: Function, *args: Tree) -> Tree:
    """`fn(*args)`, fused with nothing that comes before or after it.

    XLA's CPU backend drops barriers before it fuses and schedules, so there it takes a
    conditional whose predicate only a barrier hides. On accelerators that would stall.
    See `OptimizationBarrierExpander` in XLA's `cpu_compiler.cc`, and
    https://github.com/openxla/xla/issues/20440
    """

    def conditionally() -> Tree:
        return jax.lax.cond(
            barrier(xp.bool(True)),
            lambda: fn(*args),
            lambda: jax.tree.map(lambda x: _private.zeros(jax.typeof(x)), fn(*args)),
        )

    return jax.lax.platform_dependent(
        cpu=conditionally, default=lambda: barrier(fn(*barrier(args)))
    )


@jax.jit
def fence(tree: Tree) -> Tree:
    """`tree`, all of it computed before anything that uses any of it."""
    return fenced(lambda tree: tree, tree)


def when(flag: Array, fn: Function, carry: Tree) -> Tree:
    """`fn(carry)` if `flag`, or else `carry`. A loop works in place; a `cond` copies."""
    if not _private.is_traced(flag):
        return fn(carry) if flag else carry
    return jax.lax.while_loop(
        lambda pair: pair[0], lambda pair: (xp.bool(False), fn(pair[1])), (flag, carry)
    )[1]


def materialize(stream: Accumulator | Array) -> Array:
    """A stream as an array of its own, made the same way wherever it is read.

    If decoding were fused into a branch's first reduction in one pass but not in the
    other, the sum would be taken in another order.
    """
    if not isinstance(stream, Accumulator):
        return cast(Array, barrier(stream))
    decode = functools.partial(_fenced_decode, stream.grid, stream.dtype)
    return attach(decode, stream.planes, [read(stream)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fenced_decode(layout: Grid, dtype: Any, planes: Planes) -> Any:
    return fenced(functools.partial(layout.decode, dtype), planes)
