"""Inverted spans that recompute where they drift, with no callback.

A loop follows `revcore._strategies.repair`, pass by pass. Listed steps are undone together,
and all recomputed if any has drifted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Function, Tree
from revcore._numerics.grid import is_exact
from revcore._numerics.guard import Allowance, Guard
from revcore._strategies.repair import RESERVED_SLOTS, Streak

from ..._axes import anywhere
from ..._fences import barrier, fence, when
from ..._offload import between, bring_back
from ..._trace.jaxpr import add_cotangents
from ..._trace.variables import Env, Var
from ..._views import narrowed, planes_only, reread, widened
from ..guard import Drift, raising_plainly, report_drifts
from ..modes import SpanRunner, replay, witnesses
from ..redo import or_zeros, redo
from ..stack import Shelf, Stack, reach
from ..step import Backward, TracedStep, largest_roots, record, share_sums, undo
from .groups import GroupGradients, Point
from .rewind import Cursor, Rewinding, differentiated_as
from .scan import Scan

_SCOPE = "revcore_repair"  # What a profile calls the work that only drift causes.


@dataclass(frozen=True, eq=False, kw_only=True)
class _Repaired(SpanRunner):
    """Keeps its first state and its last.

    Attributes:
        allowance: As for `Backward`.
        enters: Whether an exact segment starts with it, so that views are all of a state.
        inverts: Whether it tries its inverses.
    """

    allowance: Allowance
    enters: bool
    inverts: bool = True

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        guard = replace(self.guard, tolerance=self.allowance.limit)
        # XLA would take seconds to fold the fingerprints of a constant first state.
        state = barrier(state) if keep else state
        last, saved = record(self.nodes, env, state, guard if keep else Guard("ignore"))
        if not keep:
            return last, None
        first = self.hold(narrowed(state) if self.enters else state)
        largest = lax.stop_gradient(largest_roots(saved, last))
        return last, (first, self.hold(last), saved, largest)

    def _backward(self, *args: Tree) -> Any:
        backward = partial(super()._backward, *args)
        return raising_plainly(backward) if witnesses(self.nodes) else backward()

    def _first(self, kept: Tree) -> Streams:
        return reread(widened(bring_back(self.destination, kept[0])))

    def _input(self, kept: Tree, beside: Tree) -> tuple[Streams, Tree]:
        """The first state, perhaps narrowed, once the backward has come to `beside`."""
        first, beside = between(self.destination, kept[0], beside)
        return bring_back(self.destination, first), beside

    def _report(self, drifts: Sequence[Drift], is_off: Array, results: Tree) -> Tree:
        """Tell an observer of the errors that were let through."""
        if self.guard.observer is None:
            return results
        accepted = [replace(d, error=jnp.where(is_off, 0, d.error)) for d in drifts]
        return report_drifts(self.guard, accepted, results)

    def _count(self, repairs: Array) -> None:
        if (on_repair := self.guard.on_repair) is not None:
            jax.debug.callback(lambda count: on_repair(int(count)), repairs)


def _is_off(drifts: Sequence[Drift]) -> Array:
    """One answer for all examples and shards, which must take the same path."""
    return anywhere([jnp.any(drift.error > drift.tolerance) for drift in drifts])


@final
@dataclass(frozen=True, eq=False)
class RepairedSteps(_Repaired):
    """Nodes that are more than one loop."""

    slots: int

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        wanted = [var for var in self.inputs if var in active]
        given = {var: cotangents.pop(var) for var in self.outputs if var in cotangents}

        def plainly(operands: Tree) -> Tree:
            env, kept, of_state, given = operands
            first, found = self._first(kept), dict(given)
            of_first = replay(
                self.nodes, self.guard, env, active, first, of_state, found
            )
            return of_first, or_zeros(found, wanted)

        def backward(span: RepairedSteps, operands: Tree) -> Tree:
            return span._repair(active, wanted, *operands)

        # Nothing vouches for the derivative of an inverse that rounds.
        pushed = self if is_exact(kept[1]) else replace(self, inverts=False)
        of_first, terms = differentiated_as(
            partial(backward, self),
            partial(backward, pushed),
            plainly,
            (env, kept, of_state, given),
        )
        add_cotangents(cotangents, terms.items())
        return cast(Streams, of_first)

    def _repair(
        self,
        active: set[Var],
        wanted: list[Var],
        env: Env,
        kept: Tree,
        of_state: Streams,
        given: Env,
    ) -> tuple[Streams, Env]:
        nodes, saved, given = self.nodes, kept[2], dict(given)
        share_sums(nodes, given)
        back = Backward(env, active, self.guard, self.allowance, self.slots, {}, [])
        back = back._replace(may_differ=bool(witnesses(nodes)), largest=kept[3])

        @jax.named_scope(_SCOPE)
        def recompute(first: Streams, totals: Env) -> tuple[Streams, Env]:
            own = back._replace(cotangents=given | totals)
            return redo(nodes, own, first, of_state, saved), or_zeros(
                own.cotangents, wanted
            )

        if not self.inverts:
            return recompute(self._input(kept, of_state)[0], {})
        state, of_state = barrier(self.load(kept[1], of_state))
        guess = back._replace(cotangents=dict(given), drifts=[])
        # The first step has its true input, unless it is a loop, whose other passes do not.
        start = int(not isinstance(nodes[0], Scan) or nodes[0].is_flat)
        _, of_first = undo(nodes[start:], guess, state, of_state, saved[start:])
        first, of_first = self._input(kept, of_first)
        if start:
            first, of_first = fence((first, of_first))
            of_first = redo(nodes[:1], guess, first, of_first, saved[:1])
        results = of_first, or_zeros(guess.cotangents, wanted)
        if len(nodes) == start:
            return results
        is_off = _is_off(guess.drifts)
        self._count(is_off * len(nodes))

        def again(results: tuple[Streams, Env]) -> tuple[Streams, Env]:
            return recompute(first, jax.tree.map(jnp.zeros_like, results[1]))

        results = self._report(guess.drifts, is_off, when(is_off, again, results))
        return cast(tuple[Streams, Env], results)


class _Walk(NamedTuple):
    """The backward of a loop, and the output of the pass that it turns to next."""

    cursor: Cursor
    state: Any
    streak: Streak


@final
@dataclass(frozen=True, eq=False)
class RepairedLoop(_Repaired, Rewinding):
    """A loop, in groups of one pass.

    An exact one seldom drifts. It is undone in a scan, which never waits for a device, and
    only then are the passes up to the last that drifted recomputed.

    Attributes:
        within: The slots of each loop or list inside a pass.
    """

    within: int

    @property
    def can_mask(self) -> bool:
        first, *others = self.scan.body
        lone = (
            not others
            and isinstance(first, TracedStep)
            and not (first.branch or first.witness)
        )
        return lone and super().can_mask

    @property
    def _unread(self) -> list[int]:
        return []  # An inverse may read any stream.

    def _for_tangents(self) -> "RepairedLoop":
        """Nothing vouches for the derivative of an inverse that rounds."""
        return self if is_exact(self.scan.state) else replace(self, inverts=False)

    def _rewind(
        self, env: Env, back: GroupGradients, kept: Tree, of_state: Streams
    ) -> Streams:
        _, last, (saved,), largest = kept
        state, of_state = barrier(self.load(last, of_state))
        length, inverts = self.scan.length, self.inverts
        cursor = Cursor(jnp.int32(length - 1), back.zeros(), back.first(of_state))
        walk = _Walk(cursor, state, Streak(*[jnp.int32(0)] * len(Streak._fields)))
        try_to_undo = partial(self._try_to_undo, back, saved, largest)
        if is_exact(state):
            walk, _ = lax.scan(
                lambda walk, _: (try_to_undo(walk)[0], None), walk, length=length
            )
            walk = walk._replace(streak=jax.tree.map(jnp.zeros_like, walk.streak))
            inverts = False
        first, walk = self._input(kept, walk)
        to = self.destination if self.slots > RESERVED_SLOTS else None
        shelf = Shelf(min(self.slots, length), to, lambda: planes_only(first))
        advance = partial(self.scan.advance, env, saved)

        def turn(carry: tuple[_Walk, Stack]) -> tuple[_Walk, Stack]:
            """Undo passes until one fails or has its input kept, and replay that one."""
            walk, stack = carry
            top = stack.top
            if inverts:
                walk, _ = lax.while_loop(
                    lambda pair: pair[1] & (pair[0].cursor.index > top),
                    lambda pair: try_to_undo(pair[0]),
                    (walk, walk.streak.tries),
                )
            now, _, streak = walk
            stride = partial(streak.stride, jnp, length, shelf.count)
            with jax.named_scope(_SCOPE):
                state, stack = reach(shelf, advance, stack, now.index, stride)

            def through(part: Scan, own: Backward, *args: Tree) -> Streams:
                return part.redo(own, widened(state), *args)

            with jax.named_scope(_SCOPE):
                cotangent, terms = self._pull(back, saved, now, through, [])
            after = Cursor(
                now.index - 1, back.add(now.totals, now.index, terms), cotangent
            )
            streak = streak.recomputed(jnp, now.index == top)
            return _Walk(after, state if inverts else None, streak), stack

        stack = shelf.started(planes_only(walk.state), length)
        (end, _, streak), _ = lax.while_loop(
            lambda carry: carry[0].cursor.index >= 0,
            turn,
            (walk if inverts else walk._replace(state=None), stack),
        )
        self._count(streak.repairs)
        return back.finish(end.cotangent, end.totals)

    def _pull(
        self,
        back: GroupGradients,
        saved: Tree,
        now: Cursor,
        through: Function,
        drifts: list[Drift],
    ) -> tuple[Point, Env]:
        """Back `through` the pass at the cursor."""

        def how(part: Scan, env: Env, found: Env) -> Streams:
            settings = self.guard, self.allowance, self.within
            own = Backward(env, back.active, *settings, found, drifts, self.can_mask)
            own = own._replace(may_differ=bool(witnesses(self.nodes)))
            rows = self.rows(saved, now.index)
            return cast(Streams, through(part, own, now.cotangent.state, rows))

        return back.pull(now.index, {}, now.cotangent, how)

    def _try_to_undo(
        self, back: GroupGradients, saved: Tree, largest: Tree, walk: _Walk
    ) -> tuple[_Walk, Array]:
        """The walk, which has moved on if the inverse held; and whether it did."""
        now, states, drifts = walk.cursor, [], list[Drift]()

        def through(part: Scan, own: Backward, *args: Tree) -> Streams:
            state, of_state = part.undo(
                own._replace(largest=largest), walk.state, *args
            )
            states.append(state)
            return of_state

        cotangent, terms = self._pull(back, saved, now, through, drifts)
        is_off = _is_off(drifts)
        cotangent = jax.tree.map(partial(jnp.where, is_off), now.cotangent, cotangent)
        index = jnp.where(is_off, now.index, now.index - 1)
        cursor = Cursor(
            index, back.add(now.totals, now.index, terms, is_off), cotangent
        )
        moved = _Walk(cursor, states[0], walk.streak.after(jnp, ~is_off))
        return self._report(drifts, is_off, moved), ~is_off
