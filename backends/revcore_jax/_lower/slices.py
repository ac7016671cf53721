"""A coupling whose branch is `chunked`, as loops over its slices."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.types import Array, State
from revcore._chunked import Chunked, call_of, runs_of
from revcore._program.program import BoundRepeat
from revcore._program.steps import BoundCoupling, BoundStep, Kind
from revcore._steps.steps import Coupling, Repeat


def as_loops(step: BoundStep, state: State) -> list[BoundRepeat] | None:
    """A coupling with a chunked branch, as couplings that each add one slice.

    The one replay of a slice then serves both to undo it and to differentiate it.
    """
    if (
        not isinstance(step, BoundCoupling)
        or step.kind is not Kind.ADDS
        or step.has_aux
        or not _is_chunked(step.branch)
    ):
        return None
    reads, target = step.inputs(state), state[step.target]
    found: list[Any] = []

    def look(*inputs: Array) -> None:
        if (call := call_of(step.branch, inputs)) is not None:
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
            branch = partial(_one_slice, step, target.shape, *place, j)
            return Coupling(branch, update=step.target, reads=reads)

        loops.append(
            BoundRepeat(
                step.label, Repeat(body, jnp.arange(count)), count, Kind.ADDS, count
            )
        )
    return loops


def _is_chunked(branch: Any) -> bool:
    return (
        _is_chunked(branch.func)
        if isinstance(branch, partial)
        else isinstance(branch, Chunked)
    )


def _one_slice(
    step: BoundCoupling,
    shape: tuple[int, ...],
    first: int,
    offset: int,
    size: int,
    j: Array,
    *inputs: Array,
) -> Array:
    """One slice of the branch's value, among zeros."""
    call = call_of(step.branch, inputs)
    assert call is not None
    start = offset + j * size
    value = call.piece(
        first + j,
        [lax.dynamic_slice_in_dim(x, start, size, call.axis) for x in call.arrays],
    )
    step.check_slice(value, shape, call.axis, size)
    return lax.dynamic_update_slice_in_dim(
        jnp.zeros_like(value, shape=shape), value, start, call.axis
    )
