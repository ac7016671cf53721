"""A loop's passes in groups, which a backward may visit in any order."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.grid import is_exact

from ... import _private
from ..._arrays import is_inexact
from ..._trace import analysis
from ..._trace.jaxpr import add_cotangents
from ..._trace.variables import Env, Var, pick
from ..._views import reread
from ..modes import SpanRunner, replay, witnesses
from ..redo import or_zeros
from ..stack import Shelf
from .scan import Scan


class Point(NamedTuple):
    """Where the loop stands between two passes, or the cotangent of that."""

    state: Streams
    carried: Env


def carried_out(scan: Scan, env: Env) -> Env:
    """What a part that has run in `env` hands to the next."""
    return {var: env[last] for var, (_, last) in scan.carried.items()}


def sliced(scan: Scan, env: Env, count: Any, length: int) -> Env:
    """What the `length` passes take that run after `count` others."""
    start = _start(scan, count, length, scan.total)
    return {
        var: lax.dynamic_slice_in_dim(env[var], start, length)
        for var in scan.sliced.values()
    }


def _start(scan: Scan, count: Any, length: int, total: int) -> Any:
    return total - count - length if scan.backwards else count


@dataclass(frozen=True, eq=False)
class ByGroups(SpanRunner):
    """A loop that is advanced `group` passes at a time. Each slot holds a `Point`."""

    scan: Scan
    group: int
    slots: int

    def one_group(self, env: Env, index: Array, carried: Env) -> tuple[Scan, Env]:
        count = index * self.group
        part = replace(self.scan, length=self.group, first=count)
        return part, env | carried | sliced(part, env, count, self.group)

    def rows(self, stacked: Tree, index: Array) -> Tree:
        """One group's, of what has a row for each pass."""
        start = _start(self.scan, index * self.group, self.group, self.scan.total)
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, self.group), stacked
        )

    def with_rows(self, stacked: Env, index: Array, own: Env) -> Env:
        """`stacked`, with one group's rows from `own`."""
        start = _start(self.scan, index * self.group, self.group, self.scan.total)
        return {
            var: lax.dynamic_update_slice_in_dim(rows, own[var], start, 0)
            for var, rows in stacked.items()
        }

    def advance(self, env: Env, index: Array, working: Point) -> tuple[Point, Env]:
        part, inner = self.one_group(env, index, working.carried)
        return Point(
            part.forward(inner, working.state), carried_out(part, inner)
        ), inner

    def _moving(
        self, given: Collection[Var], streams: Collection[int]
    ) -> set[int] | None:
        """As in `lax.scan`, so that a clock or a counter in the carry is left alone."""
        if not self.can_mask:
            return None
        count, scan = len(self.scan.state), self.scan
        moving = [i in streams for i in range(count)]
        moving += (
            is_inexact(var.aval) and (var in given or var in scan.carried)
            for var in scan.inputs
        )
        if all(moving[i] or not is_inexact(x) for i, x in enumerate(scan.state)):
            return None
        found = analysis.with_tangents(self._one_group, moving)
        return {i for i in range(count) if found[i] or moving[i]}

    def _needed(
        self, written: Collection[Var], streams: Collection[int]
    ) -> set[int] | None:
        """Likewise, so that a zero cotangent does not meet an infinite slope."""
        scan = self.scan
        wanted = [i in streams for i in range(len(scan.state))]
        if not self.can_mask or all(
            w or not is_inexact(x) for w, x in zip(wanted, scan.state, strict=True)
        ):
            return None
        lasts = {carry.last for carry in scan.carried.values()}
        found = _private.needed(
            self._one_group,
            [*wanted, *(var in written or var in lasts for var in scan.outputs)],
        )
        return {i for i, is_wanted in enumerate(wanted) if found[i] or is_wanted}

    @property
    def can_mask(self) -> bool:
        """Whether a stream with no cotangent can be left out of the backward."""
        return not is_exact(self.scan.state)

    @cached_property
    def _one_group(self) -> Any:
        """Its trace, from the streams and the loop's inputs to those and its outputs."""
        scan = self.scan

        def flat(streams: list[Array], inputs: list[Array]) -> list[Array]:
            env = dict(zip(scan.inputs, inputs, strict=True))
            point = Point(
                Streams.of(streams, scan.state.structure), pick(env, scan.carried)
            )
            last, inner = self.advance(env, jnp.int32(0), point)
            return [*last.state, *(inner[var] for var in scan.outputs)]

        return jax.make_jaxpr(flat)(list(scan.state), [var.aval for var in scan.inputs])

    @cached_property
    def _unread(self) -> list[int]:
        """The large streams, such as a trace, of which no replay needs the old values."""
        state, total = self.scan.state, _bytes(self.scan.state)
        large = [i for i, x in enumerate(state) if 16 * _bytes(x) >= total > _bytes(x)]
        if is_exact(state) or not large:
            return []
        closed = self._one_group
        results = range(len(closed.out_avals))
        large = [
            i
            for i in large
            if not _private.needed(closed, [k != i for k in results])[i]
        ]
        if not large:
            return []
        is_needed = analysis.needed_by_backward(closed)
        return [i for i in large if not is_needed[i]]

    def thinned(self, point: Point) -> Point:
        """What a slot holds of it."""
        return point._replace(
            state=point.state.put(self._unread, [None] * len(self._unread))
        )

    def restored(self, point: Point) -> Point:
        """One that a replay cannot tell from the one that was `thinned`."""
        blanks = [_private.zeros(self.scan.state[i]) for i in self._unread]
        return point._replace(state=reread(point.state.put(self._unread, blanks)))

    def seeds(self, cotangents: Env) -> Iterable[tuple[Var, int, Array]]:
        """Rows of stacked vars' cotangents that come from outside, each with its start."""
        return ()

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.slots, self.destination)


@final
class GroupGradients:
    """One backward of such a loop. Its *terms* are one group's share of the vars'."""

    def __init__(
        self, loop: ByGroups, env: Env, active: set[Var], cotangents: Env
    ) -> None:
        self._loop, self._env, self._cotangents, scan = loop, env, cotangents, loop.scan
        self._last = {v: c.last for v, c in scan.carried.items() if is_inexact(v.aval)}
        self._wanted = [
            var for var in scan.inputs if var in active and var not in scan.carried
        ]
        self._stacks = set(scan.sliced.values())
        self.active = {*self._wanted, *self._last}

    def first(self, of_state: Streams) -> Point:
        """The cotangent of the point after the last group."""
        return Point(of_state, or_zeros(self._cotangents, self._last.values()))

    def pull(
        self,
        index: Array,
        carried: Env,
        cotangent: Point,
        how: Callable[[Scan, Env, Env], Streams],
    ) -> tuple[Point, Env]:
        """Back through one group, and its terms. `how(part, env, cotangents)` does that."""
        loop, scan = self._loop, self._loop.scan
        part, inner = loop.one_group(self._env, index, carried)
        inner |= loop.rows(pick(self._env, witnesses([scan])), index)
        found = cotangent.carried | pick(self._cotangents, scan.summed.values())
        found |= loop.rows(pick(self._cotangents, scan.stacked.values()), index)
        of_state = how(part, inner, found)
        of_carried = {last: found[var] for var, last in self._last.items()}
        return Point(of_state, of_carried), self.no_terms() | pick(found, self._wanted)

    def replay(
        self, index: Array, working: Point, cotangent: Point
    ) -> tuple[Point, Env]:
        """`pull`, from the group's input."""
        state, guard = self._loop.restored(working).state, self._loop.guard

        def how(part: Scan, env: Env, found: Env) -> Streams:
            return replay(
                [part],
                guard,
                env,
                self.active,
                state,
                cotangent.state,
                found,
                masks=True,
            )

        return self.pull(index, working.carried, cotangent, how)

    def zeros(self) -> Env:
        """The totals before the last group."""
        totals = or_zeros({}, self._wanted)
        for var, start, rows in self._loop.seeds(self._cotangents):
            if var in totals:
                totals[var] = lax.dynamic_update_slice_in_dim(
                    totals[var], rows, start, 0
                )
        return totals

    def no_terms(self) -> Env:
        def group_of(var: Var) -> Any:
            return _private.stacked(self._loop.group, _private.sliced(var.aval))

        types = {v: group_of(v) if v in self._stacks else v.aval for v in self._wanted}
        return {v: _private.zeros(_private.cotangent_type(t)) for v, t in types.items()}

    def add(
        self, totals: Env, index: Array, terms: Env, unless: Array | None = None
    ) -> Env:
        """A stack's rows are written, and so those of a failed try are replaced later."""
        scan, group = self._loop.scan, self._loop.group
        start = _start(scan, index * group, group, scan.total)

        def added(var: Var, total: Array) -> Array:
            if var in self._stacks:
                return lax.dynamic_update_slice_in_dim(total, terms[var], start, 0)
            return total + (
                terms[var] if unless is None else jnp.where(unless, 0, terms[var])
            )

        return {var: added(var, total) for var, total in totals.items()}

    def finish(self, cotangent: Point, totals: Env) -> Streams:
        """Hand the vars their cotangents, and give the first state's."""
        of_firsts = [(var, cotangent.carried[last]) for var, last in self._last.items()]
        add_cotangents(self._cotangents, [*totals.items(), *of_firsts])
        return cotangent.state


def _bytes(types: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(types))
