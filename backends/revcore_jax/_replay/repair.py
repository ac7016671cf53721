"""Inverted spans that recompute where they drift, with no callback.

A loop follows `revcore._strategies.repair`, pass by pass. Listed steps cannot be indexed
at run time, and a way back from each of them would make the program quadratic in their
number. So they are undone together, and all recomputed if any has drifted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.guard import Guard
from revcore._strategies.repair import Streak

from .._arrays import anywhere, barrier, reread
from .._offload import bring_back
from .._trace.jaxpr import add_cotangents
from .._trace.variables import Env, Var, pick
from .groups import GroupGradients, Point
from .guard import report_drifts
from .modes import Recomputed, SpanRunner
from .rewind import Cursor, Rewinding, Stack, differentiated_as, step_back
from .scan import Scan, or_zeros
from .step import Backward, Drift, TracedStep, record, undo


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
        wanted = [var for var in self.inputs if var in active]
        given = {var: cotangents.pop(var) for var in self.outputs if var in cotangents}

        def recompute(operands: Tree) -> Tree:
            env, (first, _, _), of_state, given = operands
            units, found = [[node] for node in self.nodes], dict(given)
            truth = Recomputed(
                self.nodes, self.destination, self.guard, units, self.slots
            )
            return truth._reverse(env, active, first, of_state, found), or_zeros(
                found, wanted
            )

        def repair(operands: Tree) -> Tree:
            env, (_, last, saved), of_state, given = operands
            state, of_state = barrier(self.load(last, of_state))
            back = Backward(
                env, active, self.guard, self.tolerance, None, {}, dict(given), []
            )
            guess = (
                undo(self.nodes, back, state, of_state, saved)[1],
                or_zeros(back.cotangents, wanted),
            )
            is_off = _is_off(back.drifts)
            _count(self.guard, is_off * len(self.nodes))
            results = lax.cond(
                is_off, lambda _: recompute(operands), lambda guess: guess, guess
            )
            return _report(self.guard, back.drifts, is_off, results)

        # Nothing vouches for the derivative of an inverse.
        operands = env, kept, of_state, given
        of_first, terms = differentiated_as(repair, recompute, recompute, operands)
        add_cotangents(cotangents, terms.items())
        return cast(Streams, of_first)


class _Walk(NamedTuple):
    """The backward of a loop, and the output of the pass that it turns to next."""

    cursor: Cursor
    state: Streams
    streak: Streak


@final
@dataclass(frozen=True, eq=False)
class RepairedLoop(Rewinding):
    """A loop, in groups of one pass."""

    tolerance: float
    inverts: bool = True

    @property
    def can_mask(self) -> bool:
        first, *others = self.scan.body
        lone = (
            not others
            and isinstance(first, TracedStep)
            and not (first.branch or first.witness)
        )
        return lone and super().can_mask

    def _for_tangents(self) -> "RepairedLoop":
        """Nothing vouches for the derivative of an inverse."""
        return replace(self, inverts=False)

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        return _sweep(self, env, state, keep)

    def _first(self, kept: Tree) -> Streams:
        return reread(bring_back(self.destination, kept[0]))

    def _rewind(
        self, env: Env, back: GroupGradients, kept: Tree, of_state: Streams
    ) -> Streams:
        first, last, (saved,) = kept
        state, of_state = barrier(self.load(last, of_state))
        first = Point(self.load(first, of_state)[0], pick(env, self.scan.carried))
        length, zero = self.scan.length, jnp.int32(0)

        def turn(carry: tuple[_Walk, Stack]) -> tuple[_Walk, Stack]:
            """Undo passes until one fails or has its input kept, and replay that one."""
            walk, stack = carry
            top = stack.top
            (now, _, streak), _ = lax.while_loop(
                lambda pair: pair[1] & (pair[0].cursor.index > top),
                lambda pair: self._try_to_undo(back, saved, pair[0]),
                (walk, walk.streak.tries & self.inverts),
            )
            stride = partial(streak.stride, jnp, length, self.slots)
            after, stack, working = step_back(self, env, back, now, stack, stride)
            return _Walk(
                after, working.state, streak.recomputed(jnp, now.index == top)
            ), stack

        cursor = Cursor(jnp.int32(length - 1), back.first(of_state), back.zeros())
        positions = length * jnp.arange(self.slots, dtype=jnp.int32).clip(max=1)
        (end, _, streak), _ = lax.while_loop(
            lambda carry: carry[0].cursor.index >= 0,
            turn,
            (
                _Walk(cursor, state, Streak(*[zero] * len(Streak._fields))),
                Stack.of(self.filled_with(first), positions, length),
            ),
        )
        _count(self.guard, streak.repairs)
        return back.finish(end.cotangent, end.totals)

    def _try_to_undo(
        self, back: GroupGradients, saved: Tree, walk: _Walk
    ) -> tuple[_Walk, Array]:
        """The walk, which has moved on if the inverse held; and whether it did."""
        now, states, drifts = walk.cursor, [], list[Drift]()

        def how(part: Scan, env: Env, found: Env) -> Streams:
            own = Backward(
                env,
                back.active,
                self.guard,
                self.tolerance,
                None,
                {},
                found,
                drifts,
                self.can_mask,
            )
            state, of_state = part.undo(
                own, walk.state, now.cotangent.state, self.rows(saved, now.index)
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
        index = jnp.where(is_off, now.index, now.index - 1)
        cursor = Cursor(index, cotangent, back.add(now.totals, now.index, terms))
        moved = _Walk(cursor, states[0], walk.streak.after(jnp, ~is_off))
        return _report(self.guard, drifts, is_off, moved), ~is_off
