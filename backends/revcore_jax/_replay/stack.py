"""`revcore._strategies.binomial.Snapshots`, as `while_loop`s of run-time length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.types import Array, Function, Tree
from revcore._offload.destination import Destination
from revcore._strategies import binomial

from .._fences import when
from .._offload import bring_back, put_away

Stride = Callable[[Array, Array], Array]
"""How far to go before keeping a state, given the groups to go and the free slots."""


class Stack(NamedTuple):
    """Kept states. By depth: the row of each in `slots`, and the group that it enters."""

    slots: Tree
    rows: Array
    positions: Array
    depth: Array

    @classmethod
    def of(cls, slots: Tree, positions: Array, end: Array | int) -> "Stack":
        """From each row's position. Rows that are free have one at or beyond the `end`."""
        rows = jnp.argsort(positions).astype(jnp.int32)
        return cls(
            slots, rows, positions[rows], jnp.sum(positions < end, dtype=jnp.int32) - 1
        )

    @property
    def top(self) -> Array:
        return self.positions[self.depth]


@final
@dataclass(frozen=True)
class Shelf:
    """How so many states are held, as the rows of arrays.

    Attributes:
        first: If it is given, it makes the first state, which then has no row.
    """

    count: int
    destination: Destination | None
    first: Callable[[], Tree] | None = None

    def filled_with(self, state: Tree) -> Tree:
        rows = self.count - (self.first is not None)
        slots = jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), state)
        return put_away(self.destination, slots) if rows else None

    def started(self, like: Tree, length: int) -> Stack:
        """A stack with only the first state, for a chain of so many steps."""
        rows = jnp.arange(self.count, dtype=jnp.int32)
        return Stack(
            self.filled_with(like), rows, length * rows.clip(max=1), jnp.int32(0)
        )

    def put(self, slots: Tree, row: Array, state: Tree, wanted: Array | None) -> Tree:
        if slots is None:
            return None
        row = row - int(self.first is not None)
        if wanted is not None:
            state = jax.tree.map(
                partial(jnp.where, wanted), state, self._row(slots, row)
            )
        rows = put_away(self.destination, jax.tree.map(lambda x: x[None], state))
        return jax.tree.map(
            lambda all_, x: lax.dynamic_update_slice_in_dim(all_, x, row, 0),
            slots,
            rows,
        )

    def get(self, slots: Tree, row: Array) -> Tree:
        if self.first is None:
            return self._row(slots, row)
        if slots is None:
            return self.first()
        other = self._row(slots, jnp.maximum(row - 1, 0))
        return jax.tree.map(partial(jnp.where, row == 0), self.first(), other)

    def _row(self, slots: Tree, row: Array) -> Tree:
        rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, row, 1), slots)
        return jax.tree.map(lambda x: x[0], bring_back(self.destination, rows))


def binomially(length: int, slots: int) -> Stride:
    table = jnp.asarray(binomial.reaches(length, slots))
    return lambda gap, free: binomial.split(jnp, table, gap + 1, free)


def reach(
    shelf: Shelf, advance: Function, stack: Stack, index: Array, stride: Stride
) -> tuple[Tree, Stack]:
    """The true input of step `index`, and the states that earlier steps can use."""

    def leg(carry: tuple[Array, Tree, Stack]) -> tuple[Array, Tree, Stack]:
        position, working, (slots, rows, positions, depth) = carry
        stop = position + stride(index - position, shelf.count - depth)
        working = lax.fori_loop(position, stop, advance, working)
        push = stop < index
        above = jnp.minimum(depth + 1, shelf.count - 1)
        slots = when(
            push, lambda own: shelf.put(own, rows[above], working, None), slots
        )
        positions = positions.at[above].set(jnp.where(push, stop, positions[above]))
        return (
            stop,
            working,
            Stack(slots, rows, positions, jnp.where(push, above, depth)),
        )

    was_kept = (index == stack.top).astype(jnp.int32)
    start = stack.top, shelf.get(stack.slots, stack.rows[stack.depth]), stack
    _, working, stack = lax.while_loop(lambda carry: carry[0] < index, leg, start)
    return working, stack._replace(depth=stack.depth - was_kept)
