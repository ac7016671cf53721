"""Inverted spans that recompute where they drift, with no callback.

A loop follows `revcore._strategies.repair`, pass by pass. Listed steps cannot be indexed
at run time, and a way back from each of them would make the program quadratic in their
number. So they are undone together, and all recomputed if any has drifted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.guard import Guard
from revcore._strategies.repair import Streak

from .._arrays import anywhere, barrier, reread
from .._trace.jaxpr import add_cotangents
from .._trace.variables import Env, Var, pick
from .groups import ByGroups, GroupGradients, Point
from .guard import report_drifts
from .modes import Recomputed, SpanRunner
from .scan import Scan, or_zeros
from .step import Backward, Drift, record, undo


def _sweep(
    span: SpanRunner, env: Env, first: Streams, keep: bool
) -> tuple[Streams, Tree]:
    last, saved = record(
        span.nodes, env, first, span.guard if keep else Guard("ignore")
    )
    return last, (span.hold(first), span.hold(last), saved) if keep else None


def _is_off(drifts: Sequence[Drift]) -> Array:
    """One answer for all examples and shards, which must take the same path."""
    return anywhere([jnp.any(drift.error > drift.tolerance) for drift in drifts])


def _report(
    guard: Guard, drifts: Sequence[Drift], is_off: Array, results: Tree
) -> Tree:
    """Tell an observer of the errors that were let through."""
    if guard.observer is None:
        return results
    accepted = jax.tree.map(lambda error: jnp.where(is_off, 0, error), list(drifts))
    return report_drifts(guard, accepted, results)


def _count(guard: Guard, repairs: Array) -> None:
    if (on_repair := guard.on_repair) is not None:
        jax.debug.callback(lambda count: on_repair(int(count)), repairs)


@final
@dataclass(frozen=True, eq=False)
class RepairedSteps(SpanRunner):
    """Steps that stand outside a loop."""

    tolerance: float
    slots: int

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        return _sweep(self, env, state, keep)

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        first, last, saved = kept
        state, of_state = barrier(self.load(last, of_state))
        wanted = [var for var in self.inputs if var in active]
        given = {var: cotangents.pop(var) for var in self.outputs if var in cotangents}
        back = Backward(
            env, active, self.guard, self.tolerance, None, {}, dict(given), []
        )
        guess = (
            undo(self.nodes, back, state, of_state, saved)[1],
            or_zeros(back.cotangents, wanted),
        )

        def recompute(_: Tree) -> Tree:
            units, found = [[node] for node in self.nodes], dict(given)
            truth = Recomputed(
                self.nodes, self.destination, self.guard, units, self.slots
            )
            return truth._reverse(env, active, first, of_state, found), or_zeros(
                found, wanted
            )

        is_off = _is_off(back.drifts)
        _count(self.guard, is_off * len(self.nodes))
        results = lax.cond(is_off, recompute, lambda guess: guess, guess)
        of_first, terms = _report(self.guard, back.drifts, is_off, results)
        add_cotangents(cotangents, terms.items())
        return cast(Streams, of_first)


class _Cursor(NamedTuple):
    """The backward of a loop before it turns to pass `index`, whose output is `state`."""

    index: Array
    state: Streams
    cotangent: Point
    totals: Env
    streak: Streak


class _Stack(NamedTuple):
    """The kept states, the passes that they enter, and the slot of the latest."""

    slots: Tree
    positions: Array
    depth: Array


@final
@dataclass(frozen=True, eq=False)
class RepairedLoop(ByGroups):
    """A loop, in groups of one pass."""

    tolerance: float

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        return _sweep(self, env, state, keep)

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        first, last, (saved,) = kept
        state, of_state = barrier(self.load(last, of_state))
        first = Point(self.load(first, of_state)[0], pick(env, self.scan.carried))
        back, zero = GroupGradients(self, env, active, cotangents), jnp.int32(0)

        def turn(carry: tuple[_Cursor, _Stack]) -> tuple[_Cursor, _Stack]:
            """Undo passes until one fails or has its input kept, and replay that one."""
            now, stack = carry
            top = stack.positions[stack.depth]
            now, _ = lax.while_loop(
                lambda pair: pair[1] & (pair[0].index > top),
                lambda pair: self._try_to_undo(back, saved, pair[0]),
                (now, now.streak.tries),
            )
            working, stack = self._reach(env, stack, now.index, now.streak)
            cotangent, terms = back.replay(now.index, working, now.cotangent)
            totals, was_kept = back.add(now.totals, now.index, terms), now.index == top
            streak = now.streak.recomputed(jnp, was_kept)
            depth = jnp.where(was_kept, stack.depth - 1, stack.depth)
            return (
                _Cursor(now.index - 1, working.state, cotangent, totals, streak),
                stack._replace(depth=depth),
            )

        index, streak = (
            jnp.int32(self.scan.length - 1),
            Streak(*[zero] * len(Streak._fields)),
        )
        end, _ = lax.while_loop(
            lambda carry: carry[0].index >= 0,
            turn,
            (
                _Cursor(index, state, back.first(of_state), back.zeros(), streak),
                _Stack(
                    self._filled_with(first), jnp.zeros(self.slots, jnp.int32), zero
                ),
            ),
        )
        _count(self.guard, end.streak.repairs)
        return back.finish(end.cotangent, end.totals)

    def _try_to_undo(
        self, back: GroupGradients, saved: Tree, now: _Cursor
    ) -> tuple[_Cursor, Array]:
        """The cursor, which has moved on if the inverse held; and whether it did."""
        states, drifts = [], list[Drift]()

        def how(part: Scan, env: Env, found: Env) -> Streams:
            own = Backward(
                env, back.active, self.guard, self.tolerance, None, {}, found, drifts
            )
            state, of_state = part.undo(
                own, now.state, now.cotangent.state, self.rows(saved, now.index)
            )
            states.append(state)
            return of_state

        cotangent, terms = back.pull(now.index, {}, now.cotangent, how)
        is_off = _is_off(drifts)
        cotangent, terms = jax.tree.map(
            partial(jnp.where, is_off),
            (now.cotangent, back.no_terms()),
            (cotangent, terms),
        )
        moved = _Cursor(
            jnp.where(is_off, now.index, now.index - 1),
            states[0],
            cotangent,
            back.add(now.totals, now.index, terms),
            now.streak.after(jnp, ~is_off),
        )
        return _report(self.guard, drifts, is_off, moved), ~is_off

    def _reach(
        self, env: Env, stack: _Stack, index: Array, streak: Streak
    ) -> tuple[Point, _Stack]:
        """The true input of pass `index`, with states kept on the way."""

        def advance(index: Array, point: Point) -> Point:
            return self.advance(env, index, point._replace(state=reread(point.state)))[
                0
            ]

        def stride(carry: tuple[Array, Point, _Stack]) -> Any:
            position, working, (slots, positions, depth) = carry
            gap, free = index - position, self.slots - depth
            stop = position + streak.stride(
                jnp, self.scan.length, self.slots, gap, free
            )
            working = lax.fori_loop(position, stop, advance, working)
            push, row = stop < index, jnp.minimum(depth + 1, self.slots - 1)
            stack = _Stack(
                self._put(slots, row, working, push),
                positions.at[row].set(jnp.where(push, stop, positions[row])),
                jnp.where(push, row, depth),
            )
            return stop, working, stack

        start = stack.positions[stack.depth], self._get(stack.slots, stack.depth), stack
        return lax.while_loop(lambda carry: carry[0] < index, stride, start)[1:]
