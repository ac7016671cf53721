"""A `Repeat` recomputed from a few states, in a program that is the same at any length.

The backward is one scan over a small machine. At each turn it either advances its
working state by one group of passes, keeping the result if the binomial schedule says
so, or differentiates the last group that is still to do.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.guard import Guard
from revcore._offload.destination import Destination
from revcore._program.spans import Passes
from revcore._strategies import binomial

from .. import _private
from .._arrays import reread
from .._trace.variables import Env, Var, pick
from .groups import ByGroups, GroupGradients, Point, carried_out, sliced
from .scan import Scan
from .step import TracedNode


def schedule(
    scan: Scan, passes: Passes, destination: Destination | None, guard: Guard
) -> list[TracedNode]:
    """`scan`, as a head that is recomputed and a tail that is not."""
    if passes.tail >= scan.length:
        return [scan]
    groups = (scan.length - passes.tail) // passes.group
    head = scan.part(0, scan.length - passes.tail)
    recomputed = _Head(
        [head], destination, guard, head, passes.group, min(passes.slots, groups)
    )
    return [_Joined(scan, recomputed, scan.part(head.length, passes.tail))]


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
        second = (
            env
            | carried_out(whole, first)
            | sliced(self.tail, env, self.tail.first, self.tail.length)
        )
        state = self.tail.forward(second, state)
        env.update(pick(second, self.outputs))
        env.update({var: first[var] + second[var] for var in whole.summed.values()})
        for var in whole.stacked.values():
            env[var] = jnp.concat(
                [first[var], second[var]][:: -1 if whole.backwards else 1]
            )
        return state


class _Machine(NamedTuple):
    """The backward between two turns.

    Attributes:
        target: The group to differentiate next.
        depth: The slot of the latest kept state.
        positions: The group that each slot's state enters.
        ahead: How far the working state is beyond the latest kept one. With 0, it is
            stale, and that one is loaded.
    """

    target: Array
    depth: Array
    positions: Array
    ahead: Array
    slots: Tree
    working: Tree
    cotangent: Tree
    of_given: Env


@final
@dataclass(frozen=True, eq=False)
class _Head(ByGroups):
    """The passes that are recomputed."""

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

        def turn(carry: Any, _: None) -> tuple[Any, Env]:
            index, working, slots, sums = carry
            if keep:
                row = jnp.count_nonzero(positions <= index).astype(index.dtype) - 1
                wanted = None if self.slots == self._groups else positions[row] == index
                slots = self._put(slots, row, working, wanted)
            working, inner = self.advance(env, index, working)
            sums = {var: total + inner[var] for var, total in sums.items()}
            return (index + 1, working, slots, sums), pick(inner, scan.stacked.values())

        working = Point(state, pick(env, scan.carried))
        slots = self._filled_with(working) if keep else None
        sums = {var: _private.zeros(var.aval) for var in scan.summed.values()}
        (_, (state, carried), slots, sums), stacked = lax.scan(
            turn,
            (jnp.int32(0), working, slots, sums),
            length=self._groups,
            reverse=scan.backwards,
        )
        env.update(sums)
        env.update(
            {var: x.reshape(scan.length, *x.shape[2:]) for var, x in stacked.items()}
        )
        env.update({last: carried[var] for var, (_, last) in scan.carried.items()})
        return state, slots

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        groups, back = self._groups, GroupGradients(self, env, active, cotangents)

        def differentiate(index: Array, working: Point, cotangent: Point) -> Tree:
            return working, *back.replay(index, working, cotangent)

        def advance(index: Array, working: Point, cotangent: Point) -> Tree:
            working = working._replace(state=reread(working.state))
            return self.advance(env, index, working)[0], cotangent, back.no_terms()

        def turn(now: _Machine, _: None) -> tuple[_Machine, None]:
            top, working = now.positions[now.depth], self._get(now.slots, now.depth)
            index = top + now.ahead
            if self.slots == groups:
                _, cotangent, terms = differentiate(index, working, now.cotangent)
                now = now._replace(depth=now.depth - 1)
            else:
                working = jax.tree.map(
                    lambda a, b: jnp.where(now.ahead == 0, a, b), working, now.working
                )
                working, cotangent, terms = lax.cond(
                    index == now.target,
                    differentiate,
                    advance,
                    index,
                    working,
                    now.cotangent,
                )
                now = self._move_on(now, working)
            of_given = back.add(now.of_given, index, terms)
            return now._replace(cotangent=cotangent, of_given=of_given), None

        positions = self._first_positions()
        machine = _Machine(
            target=jnp.int32(groups - 1),
            depth=jnp.sum(positions < groups, dtype=jnp.int32) - 1,
            positions=positions,
            ahead=jnp.int32(0),
            slots=kept,
            working=None if self.slots == groups else self._get(kept, jnp.int32(0)),
            cotangent=back.first(of_state),
            of_given=back.zeros(),
        )
        # The schedule for one more group, whose first advances the forward has made.
        end, _ = lax.scan(
            turn, machine, length=binomial.advances(groups + 1, self.slots)
        )
        return back.finish(end.cotangent, end.of_given)

    def _move_on(self, now: _Machine, working: Tree) -> _Machine:
        """The machine's place after a turn that has left it with `working`."""
        top, table = (
            now.positions[now.depth],
            jnp.asarray(binomial.reaches(self._groups + 1, self.slots)),
        )
        done, ahead = top + now.ahead == now.target, now.ahead + 1
        stop = binomial.split(jnp, table, now.target + 1 - top, self.slots - now.depth)
        push = ~done & (ahead == stop) & (top + ahead < now.target)
        row = jnp.minimum(now.depth + 1, self.slots - 1)
        return now._replace(
            target=jnp.where(done, now.target - 1, now.target),
            depth=now.depth
            + jnp.where(push, 1, jnp.where(done & (now.ahead == 0), -1, 0)),
            positions=now.positions.at[row].set(
                jnp.where(push, top + ahead, now.positions[row])
            ),
            ahead=jnp.where(done | push, 0, ahead),
            slots=self._put(now.slots, row, working, push),
            working=working,
        )
