"""`chunked`: a scan over the slices of each size."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from revcore._callables import Transparent
from revcore._chunked import Chunked, Piece, SlicedCall, call_of, runs_of
from revcore._moves import Couple, Kind, Move
from revcore._program import Loop
from revcore._run import run
from revcore._steps import Coupling, Repeat
from revcore._strategies import Reverse
from revcore._types import Array, State, Tree

key_for = jax.random.fold_in

_RECOMPUTE = Reverse(every=1, on_drift="ignore")


def over_slices(call: SlicedCall) -> Tree:
    """The results are the side outputs of couplings that add nothing."""
    results = []
    for first, offset, size, count in runs_of(call.sizes):

        def stack(
            x: Array, offset: int = offset, size: int = size, count: int = count
        ) -> Array:
            axis = call.axis % x.ndim
            x = lax.slice_in_dim(x, offset, offset + size * count, axis=axis)
            return jnp.moveaxis(
                x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0
            )

        def body(x: Tree) -> Coupling:
            return Coupling(
                partial(_Aside(call.piece), *x), update=0, reads=(), has_aux=True
            )

        repeat = Repeat(
            body, (first + jnp.arange(count), list(map(stack, call.arrays)))
        )
        (stacked,) = run(
            repeat, (jnp.zeros(()),), batch_dims=0, memory=_RECOMPUTE, exact=False
        ).aux
        call.join([jax.tree.map(lambda x: x[0], stacked)])  # To check it.
        results.append(stacked)
    return jax.tree.map(partial(_unstacked, call.axis), *results)


@dataclass(frozen=True)
class _Aside(Transparent):
    piece: Piece

    @property
    def __name__(self) -> str:
        return self.piece.title

    def __call__(self, index: Array, slices: list[Array]) -> tuple[Array, Tree]:
        return jnp.zeros(()), self.piece(index, slices)


def _unstacked(axis: int, *runs: Array) -> Array:
    if runs[0].ndim == 1:
        return jnp.concat(runs)
    axis %= runs[0].ndim - 1
    return jnp.concat(
        [lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2) for x in runs],
        axis=axis,
    )


def as_loops(move: Move, state: State) -> list[Loop] | None:
    """A coupling with a chunked branch, as couplings that each add one slice.

    The one replay of a slice then serves both to undo it and to differentiate it.
    """
    if (
        not isinstance(move, Couple)
        or move.kind is not Kind.ADDS
        or move.has_aux
        or not _is_chunked(move.branch)
    ):
        return None
    reads, target = move.inputs(state), state[move.target]
    found: list[Any] = []

    def look(*inputs: Array) -> None:
        if (call := call_of(move.branch, inputs)) is not None:
            found.extend([call.sizes, call.axis])

    jax.eval_shape(
        look, *(jax.ShapeDtypeStruct(state[i].shape, state[i].dtype) for i in reads)
    )
    if (
        not found
        or not -len(target.shape) <= found[1] < len(target.shape)
        or sum(found[0]) != target.shape[found[1]]
    ):
        return None
    loops = []
    for first, offset, size, count in runs_of(found[0]):

        def body(
            j: Array, place: tuple[int, int, int] = (first, offset, size)
        ) -> Coupling:
            branch = partial(_one_slice, move, target.shape, *place, j)
            return Coupling(branch, update=move.target, reads=reads)

        loops.append(
            Loop(move.label, Repeat(body, jnp.arange(count)), count, Kind.ADDS, count)
        )
    return loops


def _is_chunked(branch: Any) -> bool:
    return (
        _is_chunked(branch.func)
        if isinstance(branch, partial)
        else isinstance(branch, Chunked)
    )


def _one_slice(
    move: Couple,
    shape: tuple[int, ...],
    first: int,
    offset: int,
    size: int,
    j: Array,
    *inputs: Array,
) -> Array:
    """One slice of the branch's value, among zeros."""
    call = call_of(move.branch, inputs)
    assert call is not None
    start = offset + j * size
    value = call.piece(
        first + j,
        [lax.dynamic_slice_in_dim(x, start, size, call.axis) for x in call.arrays],
    )
    move.check_slice(value, shape, call.axis, size)
    return lax.dynamic_update_slice_in_dim(
        jnp.zeros_like(value, shape=shape), value, start, call.axis
    )
