"""A coupling whose branch is `chunked`, as couplings that each add one slice.

The one replay of a slice then serves both to undo it and to differentiate it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array
from revcore._chunked import checked_slice, has_chunked_branch, sliced_call
from revcore._numerics.grid import read
from revcore._program.coupling import BoundCoupling
from revcore._program.slices import SliceRun, runs_of
from revcore._program.steps import BoundRepeat, Node
from revcore._steps.steps import Coupling, Repeat

from .. import _private
from .._axes import mesh_axes


def as_loops(step: Node, state: Streams) -> list[BoundRepeat]:
    """A loop for each size of slice, or none if the step cannot be sliced."""
    if not has_chunked_branch(step):
        return []
    reads, target = step.inputs(state), step.step.update
    runs = list[SliceRun]()

    like = state.specs()

    def look(*inputs: Array) -> None:
        call = sliced_call(step, state, inputs)
        # A slice of an explicitly sharded axis has no type of its own.
        if call is not None and not any(mesh_axes(x, call.axis) for x in call.arrays):
            runs.extend(runs_of(call.sizes))

    def loop(slices: SliceRun) -> BoundRepeat:
        def body(j: Array) -> Coupling:
            branch = partial(_one_slice, step, like, slices, j)
            return Coupling(branch, update=target, reads=step.step.reads)

        repeat = Repeat(body, jnp.arange(slices.number))
        return BoundRepeat(
            step.label, step.backend, repeat, slices.number, [step.outline]
        )

    jax.make_jaxpr(look)(*(read(state[i]) for i in reads))
    return list(map(loop, runs))


def _one_slice(
    step: BoundCoupling, like: Streams, slices: SliceRun, j: Array, *inputs: Array
) -> Array:
    """One slice of the branch's value, among zeros."""
    call, shape = sliced_call(step, like, inputs), like[step.targets(like)[0]].shape
    assert call is not None
    start, size, axis = slices.offset + j * slices.size, slices.size, call.axis
    own = [lax.dynamic_slice_in_dim(x, start, size, axis) for x in call.arrays]
    value = checked_slice(step, call.piece(slices.first + j, own), shape, axis, size)
    zeros = _private.zeros(jax.typeof(value).update(shape=shape))
    return lax.dynamic_update_slice_in_dim(zeros, value, start, axis)
