"""A `Repeat` recomputed from a few states, in a program that is the same at any length.

The forward keeps the states of the binomial schedule's first sweep, and `rewind.py` follows
the rest of it. With a slot for each group, the backward is a plain scan.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.guard import Guard
from revcore._offload.destination import Destination
from revcore._program.spans import Passes
from revcore._strategies import binomial

from ... import _private
from ..._trace.variables import Env, Var, pick
from ..stack import Stack, binomially
from ..step import TracedNode, run
from .groups import GroupGradients, Point, carried_out, sliced
from .rewind import Cursor, Rewinding, rewind
from .scan import Scan


def schedule(
    scan: Scan, passes: Passes, destination: Destination | None, guard: Guard
) -> list[TracedNode]:
    """`scan`, as a head that is recomputed and a tail that is not."""
    if passes.tail >= scan.length:
        return [scan]
    groups = (scan.length - passes.tail) // passes.group
    head = scan.part(0, scan.length - passes.tail)
    tail = scan.part(head.length, passes.tail)
    handed = {
        var: Var(_private.stacked(tail.length, _private.sliced(var.aval)))
        for var in (scan.sliced.values() if tail.length else ())
    }
    slots = min(passes.slots, groups)
    recomputed = _Head([head], destination, guard, head, passes.group, slots, handed)
    return [_Joined(scan, recomputed, tail)]


@final
@dataclass(frozen=True, eq=False)
class _Joined(TracedNode):
    whole: Scan
    head: "_Head"
    tail: Scan

    @property
    def inputs(self) -> list[Var]:
        return self.whole.inputs

    @property
    def outputs(self) -> list[Var]:
        return self.whole.outputs

    def forward(self, env: Env, state: Streams) -> Streams:
        whole, first = self.whole, dict(env)
        state = self.head.forward(first, state)
        if not self.tail.length:
            env.update(pick(first, self.outputs))
            return state
        second = env | carried_out(whole, first)
        for var, rows in self.head.tail_rows(env).items():
            second[var] = _private.constant_with(first[self.head.handed[var]], rows)
        state = self.tail.forward(second, state)
        env.update(pick(second, self.outputs))
        env.update({var: first[var] + second[var] for var in whole.summed.values()})
        for var in whole.stacked.values():
            rows, start = second[var], self.head.tail_start
            env[var] = lax.dynamic_update_slice_in_dim(first[var], rows, start, 0)
        return state


@final
@dataclass(frozen=True, eq=False)
class Nested(TracedNode):
    """A loop inside a loop. Where that is replayed, this one runs as its `schedule`."""

    scan: Scan
    scheduled: Sequence[TracedNode]

    @property
    def inputs(self) -> list[Var]:
        return self.scan.inputs

    @property
    def outputs(self) -> list[Var]:
        return self.scan.outputs

    def forward(self, env: Env, state: Streams) -> Streams:
        return run(self.scheduled, env, state)


@final
@dataclass(frozen=True, eq=False)
class _Head(Rewinding):
    """The passes that are recomputed.

    Its stacks have rows for the tail too, and it hands the tail its slices. So neither an
    output nor a cotangent is joined from two parts, which would copy it.

    Attributes:
        handed: From each stacked input to the var of the tail's rows.
    """

    handed: dict[Var, Var]

    @property
    def outputs(self) -> list[Var]:
        return [*super().outputs, *self.handed.values()]

    @property
    def tail_start(self) -> int:
        return 0 if self.scan.backwards else self.scan.length

    def tail_rows(self, env: Env) -> Env:
        """The tail's slices of each stacked input."""
        scan = self.scan
        length = scan.total - scan.length
        return sliced(scan, env, scan.length, length) if self.handed else {}

    def _has_tangent(self, var: Var, moving: Collection[Var]) -> bool:
        sources = [source for source, own in self.handed.items() if own == var]
        return sources[0] in moving if sources else super()._has_tangent(var, moving)

    def seeds(self, cotangents: Env) -> Iterator[tuple[Var, int, Array]]:
        for var, own in self.handed.items():
            if own in cotangents:
                yield var, self.tail_start, cotangents[own]

    @property
    def _groups(self) -> int:
        return self.scan.length // self.group

    def _first_positions(self) -> Array:
        """The groups whose inputs the forward keeps. Unused slots are beyond the end."""
        if self.slots == self._groups:
            return jnp.arange(self.slots, dtype=jnp.int32)
        starts = [
            0,
            *itertools.accumulate(binomial.first_sweep(self._groups + 1, self.slots)),
        ]
        return jnp.array(
            (starts + [self._groups] * self.slots)[: self.slots], jnp.int32
        )

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        scan, positions = self.scan, self._first_positions()

        def turn(carry: Any, _: None) -> tuple[Any, None]:
            index, working, slots, sums, stacked = carry
            if keep:
                row = jnp.count_nonzero(positions <= index).astype(index.dtype) - 1
                wanted = None if self.slots == self._groups else positions[row] == index
                slots = self.shelf.put(slots, row, self.thinned(working), wanted)
            working, inner = self.advance(env, index, working)
            sums = {var: total + inner[var] for var, total in sums.items()}
            return (
                index + 1,
                working,
                slots,
                sums,
                self.with_rows(stacked, index, inner),
            ), None

        rows = self.tail_rows(env)
        working = Point(state, pick(env, scan.carried))
        slots = self.shelf.filled_with(self.thinned(working)) if keep else None
        sums, stacked = (
            {var: _private.zeros(var.aval) for var in table.values()}
            for table in (scan.summed, scan.stacked)
        )
        start = jnp.int32(0), working, slots, sums, stacked
        (_, (state, carried), slots, sums, stacked), _ = lax.scan(
            turn, start, length=self._groups
        )
        env.update(
            sums | stacked | {own: rows[var] for var, own in self.handed.items()}
        )
        env.update({last: carried[var] for var, (_, last) in scan.carried.items()})
        return state, slots

    def _first(self, kept: Tree) -> Streams:
        return self.restored(self.shelf.get(kept, jnp.int32(0))).state

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        if self.slots < self._groups:
            return super()._reverse(env, active, kept, of_state, cotangents)
        back = GroupGradients(self, env, active, cotangents)

        def turn(now: Cursor, _: None) -> tuple[Cursor, None]:
            cotangent, terms = back.replay(
                now.index, self.shelf.get(kept, now.index), now.cotangent
            )
            return Cursor(
                now.index - 1, back.add(now.totals, now.index, terms), cotangent
            ), None

        start = Cursor(jnp.int32(self._groups - 1), back.zeros(), back.first(of_state))
        end, _ = lax.scan(turn, start, length=self._groups)
        return back.finish(end.cotangent, end.totals)

    def _rewind(
        self, env: Env, back: GroupGradients, kept: Tree, of_state: Streams
    ) -> Streams:
        # The schedule for one more group, whose first advances the forward has made.
        stride = binomially(self._groups + 1, self.slots)
        stack = Stack.of(kept, self._first_positions(), self._groups)
        return rewind(self, env, back, of_state, stack, jnp.int32(self._groups), stride)
