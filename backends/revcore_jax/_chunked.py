"""`chunked`: a scan over the slices of each size."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.callables import Transparent
from revcore._base.types import Array, Tree
from revcore._program.slices import Piece, SlicedCall, SliceRun, runs_of
from revcore._run import run
from revcore._steps.steps import Layer, Repeat
from revcore._strategies.strategies import Reverse

from ._axes import mesh_axes, sharded_over

_RECOMPUTE = Reverse(on_drift="ignore")


def over_slices(call: SlicedCall) -> Tree:
    """The results are the side outputs of layers that pass a scalar on."""

    def body(x: Tree) -> Layer:
        return Layer(partial(_Aside(call.piece), *x), has_aux=True)

    results = []
    for slices in runs_of(call.sizes):
        indices = slices.first + jnp.arange(slices.number)
        repeat = Repeat(
            body, (indices, [_stacked(call.axis, slices, x) for x in call.arrays])
        )
        (stacked,) = run(repeat, jnp.zeros(()), batch_dims=0, memory=_RECOMPUTE).aux
        call.join([jax.tree.map(lambda x: x[0], stacked)])  # To check it.
        results.append(stacked)
    return jax.tree.map(
        partial(_unstacked, call.axis, mesh_axes(call.arrays[0], call.axis)), *results
    )


@dataclass(frozen=True)
class _Aside(Transparent):
    piece: Piece

    @property
    def __name__(self) -> str:
        return self.piece.title

    def __call__(self, index: Array, slices: list[Array], state: Array) -> Tree:
        return state, self.piece(index, slices)


def _stacked(axis: int, slices: SliceRun, x: Array) -> Array:
    axis %= x.ndim
    _, offset, size, number = slices
    axes = mesh_axes(x, axis)
    x = sharded_over(None, x, axis)
    x = lax.slice_in_dim(x, offset, offset + size * number, axis=axis)
    shape = *x.shape[:axis], number, size, *x.shape[axis + 1 :]
    return sharded_over(axes, jnp.moveaxis(x.reshape(shape), axis, 0), axis + 1)


def _unstacked(axis: int, axes: Any, *runs: Array) -> Array:
    if runs[0].ndim == 1:
        return jnp.concat(runs)
    axis %= runs[0].ndim - 1
    whole = [jnp.moveaxis(sharded_over(None, x, axis + 1), 0, axis) for x in runs]
    joined = jnp.concat([lax.collapse(x, axis, axis + 2) for x in whole], axis=axis)
    return sharded_over(axes, joined, axis)
