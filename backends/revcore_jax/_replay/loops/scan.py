"""A traced `Repeat`: one `lax.scan` forwards, and one the other way to undo it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Function, Tree
from revcore._numerics.guard import Guard

from ... import _private
from ..._arrays import is_inexact
from ..._trace.jaxpr import TracedFunction, add_cotangents
from ..._trace.variables import Env, Var, pick
from ..._views import narrowed, planes_only
from ..redo import advanced, or_zeros, redo
from ..stack import Shelf, binomially, reach
from ..step import (
    Backward,
    ReversibleNode,
    TracedNode,
    inputs_of,
    outputs_of,
    record,
    run,
    undo,
)


class Carry(NamedTuple):
    """What a pass hands to the next, and what the last pass hands out of the loop."""

    next: Var
    last: Var


@final
@dataclass(frozen=True, eq=False)
class Scan(ReversibleNode):
    """The passes of one loop.

    Attributes:
        prelude: What the `Repeat`'s body computes as it builds the steps of a pass.
        body: Those steps.
        counter: The index of the pass.
        sliced: From each var of a pass to the stacked var that it is a slice of.
        stacked: From vars of a pass to the vars that stack them.
        summed: From vars of a pass to the vars that add them up.
        carried: By each var that a pass takes from the one before, or at first from
            outside.
        total: The length of the whole loop, of which this may be a part.
        state: The types of the state.
        first: How many of its passes run before this part.
        unroll: As for `lax.scan`.
        is_flat: Whether its passes only add to streams that none of them reads.
    """

    length: int
    backwards: bool
    prelude: TracedFunction
    body: Sequence[TracedNode]
    counter: Var
    sliced: dict[Var, Var]
    stacked: dict[Var, Var]
    summed: dict[Var, Var]
    carried: dict[Var, Carry]
    total: int
    state: Streams
    first: Any = 0
    unroll: int | bool = 1
    is_flat: bool = False

    @cached_property
    def _shared(self) -> list[Var]:
        """What every pass reads from outside."""
        own = {self.counter, *self.sliced, *self.carried}
        return [var for var in inputs_of([self.prelude, *self.body]) if var not in own]

    @property
    def inputs(self) -> list[Var]:
        return sorted({*self._shared, *self.sliced.values(), *self.carried})

    @property
    def outputs(self) -> list[Var]:
        finals = [last for _, last in self.carried.values()]
        return [*self.stacked.values(), *self.summed.values(), *finals]

    def forward(self, env: Env, state: Streams) -> Streams:
        return self._forward(env, state, None)[0]

    def record(self, env: Env, state: Streams, guard: Guard) -> tuple[Streams, Tree]:
        return self._forward(env, state, guard)

    def mark_active(self, active: set[Var]) -> None:
        active.update(filter(lambda var: is_inexact(var.aval), self.outputs))

    @property
    def result(self) -> Streams:
        return self.state

    def needed(self, state: Streams) -> Streams:
        return narrowed(state) if self.is_flat else planes_only(state)

    def part(self, first: int, length: int) -> "Scan":
        """So many passes, after so many others. It expects only their slices."""
        return replace(self, first=first, length=length)

    def slices(self, env: Env) -> Env:
        """What the passes take in turn, still stacked."""
        return {inner: env[outer] for inner, outer in self.sliced.items()}

    def index(self, count: Array) -> Array:
        """The index of the pass that runs after `count` others."""
        count = self.first + count
        return self.total - 1 - count if self.backwards else count

    def _forward(
        self, env: Env, state: Streams, guard: Guard | None
    ) -> tuple[Streams, Tree]:
        shared = pick(env, self._shared)
        read = {var for node in self.body for var in node.inputs}
        remembered = read & {*self.carried, *outputs_of(self.body)}

        def one_pass(carry: Any, slices: Env) -> tuple[Any, Any]:
            count, state, carried, sums = carry
            inner = shared | slices | carried | {self.counter: self.index(count)}
            inner |= self.prelude(inner)[1]
            if guard is None:
                state, saved = run(self.body, inner, state), None
            else:
                state, own = record(self._reversible, inner, state, guard)
                saved = own, pick(inner, remembered - self.stacked.keys())
            carried = {var: inner[new] for var, (new, _) in self.carried.items()}
            sums = {var: total + inner[var] for var, total in sums.items()}
            return (count + 1, state, carried, sums), (
                pick(inner, self.stacked),
                saved,
            )

        sums = {var: _private.zeros(var.aval) for var in self.summed}
        start = jnp.int32(0), state, pick(env, self.carried), sums
        (_, state, carried, sums), (stacked, saved) = lax.scan(
            one_pass, start, self.slices(env), self.length, self.backwards, self.unroll
        )
        if guard is not None:
            saved[1].update(pick(stacked, remembered))
        env.update({outer: stacked[inner] for inner, outer in self.stacked.items()})
        env.update({outer: sums[inner] for inner, outer in self.summed.items()})
        env.update({last: carried[var] for var, (_, last) in self.carried.items()})
        return state, saved

    @property
    def _reversible(self) -> Sequence[ReversibleNode]:
        return cast(Sequence[ReversibleNode], self.body)

    def _active_inside(self, outside: set[Var]) -> set[Var]:
        active = outside.intersection(self._shared)
        active.update(inner for inner, outer in self.sliced.items() if outer in outside)
        active.update(var for var in self.carried if is_inexact(var.aval))
        self.prelude.mark_active(active)
        for node in self._reversible:
            node.mark_active(active)
        return active

    def advance(self, env: Env, saved: Tree, count: Array, state: Streams) -> Streams:
        """The state after the pass that follows `count` others, from the one before."""
        row = self.length - 1 - count if self.backwards else count
        rows = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, row, keepdims=False),
            self.slices(env) | saved[1],
        )
        inner = pick(env, self._shared) | rows | {self.counter: self.index(count)}
        return advanced(self._reversible, inner | self.prelude(inner)[1], state)

    def undo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> tuple[Streams, Streams]:
        def through(_: Array, *args: Any) -> tuple[Streams, Streams]:
            return undo(self._reversible, *args)

        return self._back(through, backward, state, cotangent, saved)

    def redo(
        self, backward: Backward, state: Streams, cotangent: Streams, saved: Tree
    ) -> Streams:
        shelf = Shelf(
            min(backward.slots, self.length), None, lambda: planes_only(state)
        )
        stride = binomially(self.length, shelf.count)
        advance = partial(self.advance, backward.env, saved)
        is_same = self.is_flat or self.length == 1

        def through(
            count: Array, inside: Backward, stack: Any, cotangent: Streams, own: Tree
        ) -> tuple[Any, Streams]:
            given = state
            if not is_same:
                given, stack = reach(shelf, advance, stack, count, stride)
            return stack, redo(self._reversible, inside, given, cotangent, own)

        stack = None if is_same else shelf.started(planes_only(state), self.length)
        return self._back(through, backward, stack, cotangent, saved)[1]

    def _back(
        self,
        through: Function,
        backward: Backward,
        state: Any,
        cotangent: Streams,
        saved: Tree,
    ) -> tuple[Any, Streams]:
        """Go `through` the steps of each pass, last to first. That hands on a `state`."""
        shared, outer = pick(backward.env, self._shared), backward.cotangents
        active = self._active_inside(backward.active)
        of_sums, of_stacked = (
            {inner: outer.pop(var) for inner, var in table.items() if var in outer}
            for table in (self.summed, self.stacked)
        )

        def one_pass(carry: Any, xs: Any) -> tuple[Any, Any]:
            count, state, cotangent, of_carried, of_shared = carry
            slices, (own, remembered), of_stacked = xs
            inner = shared | slices | remembered | {self.counter: self.index(count)}
            inside = backward._replace(
                env=inner,
                active=active,
                cotangents={},
                drifts=[],
                passes=(*backward.passes, inner[self.counter]),
            )
            found = inside.cotangents
            add_cotangents(
                found, [*of_shared.items(), *of_sums.items(), *of_stacked.items()]
            )
            add_cotangents(
                found, ((self.carried[var].next, x) for var, x in of_carried.items())
            )
            moving = pick(inner, active.intersection(self.prelude.inputs))

            def prelude(moving: Env) -> tuple[Env, Env]:
                built = self.prelude(inner | moving)[1]
                return pick(built, active), {
                    r: x for r, x in built.items() if r not in active
                }

            built, pull, inert = jax.vjp(prelude, moving, has_aux=True)
            inner |= built | inert
            state, cotangent = through(count, inside, state, cotangent, own)
            add_cotangents(found, pull(or_zeros(found, built))[0].items())
            of_slices = or_zeros(found, active.intersection(self.sliced))
            carry = (
                count - 1,
                state,
                cotangent,
                or_zeros(found, of_carried),
                pick(found, of_shared),
            )
            return carry, (of_slices, inside.drifts)

        lasts = {var: last for var, (_, last) in self.carried.items() if var in active}
        given = or_zeros(
            {v: outer.pop(v) for v in lasts.values() if v in outer}, lasts.values()
        )
        of_carried = {var: given[last] for var, last in lasts.items()}
        of_shared = or_zeros({}, active.intersection(self._shared))
        start = jnp.int32(self.length - 1), state, cotangent, of_carried, of_shared
        xs = self.slices(backward.env), saved, of_stacked
        (_, state, cotangent, of_carried, of_shared), (of_slices, drifts) = lax.scan(
            one_pass, start, xs, self.length, not self.backwards, self.unroll
        )
        add_cotangents(outer, ((self.sliced[var], x) for var, x in of_slices.items()))
        add_cotangents(outer, [*of_shared.items(), *of_carried.items()])
        backward.drifts.extend(drifts)
        return state, cotangent
