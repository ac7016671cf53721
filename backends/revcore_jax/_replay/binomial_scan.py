"""A `Repeat` recomputed from a few states, in a program that is the same at any length.

The backward is one scan over a small machine. At each turn it either advances its
working state by one group of passes, keeping the result if the binomial schedule says
so, or differentiates the last group that is still to do.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._offload.destination import Destination
from revcore._program.spans import Passes
from revcore._strategies import binomial

from .. import _private
from .._arrays import is_inexact, reread
from .._offload import bring_back, put_away
from .._trace.jaxpr import add_cotangents
from .._trace.variables import Env, Var, pick
from .modes import SpanRunner, replay
from .scan import Scan, or_zeros
from .step import TracedNode


def schedule(
    scan: Scan, passes: Passes, destination: Destination | None
) -> list[TracedNode]:
    """`scan`, as a head that is recomputed and a tail that is not."""
    if passes.tail >= scan.length:
        return [scan]
    groups = (scan.length - passes.tail) // passes.group
    head = scan.part(0, scan.length - passes.tail)
    recomputed = _Head(
        [head], destination, head, passes.group, min(passes.slots, groups)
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
            | _carried_out(whole, first)
            | _sliced(self.tail, env, self.tail.first, self.tail.length)
        )
        state = self.tail.forward(second, state)
        env.update(pick(second, self.outputs))
        env.update({var: first[var] + second[var] for var in whole.summed.values()})
        for var in whole.stacked.values():
            env[var] = jnp.concat(
                [first[var], second[var]][:: -1 if whole.backwards else 1]
            )
        return state


def _carried_out(scan: Scan, env: Env) -> Env:
    """What a part that has run in `env` hands to the next."""
    return {var: env[last] for var, (_, last) in scan.carried.items()}


def _start(scan: Scan, count: Any, length: int, total: int) -> Any:
    """Where, among `total` passes, the `length` that run after `count` others lie."""
    return total - count - length if scan.backwards else count


def _sliced(scan: Scan, env: Env, count: Any, length: int) -> Env:
    start = _start(scan, count, length, scan.total)
    return {
        var: lax.dynamic_slice_in_dim(env[var], start, length)
        for var in scan.sliced.values()
    }


class _Point(NamedTuple):
    """Where the loop stands between two passes, or the cotangent of that."""

    state: Streams
    carried: Env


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
class _Head(SpanRunner):
    """The passes that are recomputed. Each slot holds a `_Point`."""

    scan: Scan
    group: int
    slots: int

    @property
    def _groups(self) -> int:
        return self.scan.length // self.group

    def _one_group(self, env: Env, index: Array, carried: Env) -> tuple[Scan, Env]:
        count = index * self.group
        part = replace(self.scan, length=self.group, first=count)
        return part, env | carried | _sliced(part, env, count, self.group)

    def _advance(self, env: Env, index: Array, working: Tree) -> tuple[Tree, Env]:
        part, inner = self._one_group(env, index, working.carried)
        return _Point(
            part.forward(inner, working.state), _carried_out(part, inner)
        ), inner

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

    def _put(
        self, slots: Tree, row: Array, working: Tree, wanted: Array | None
    ) -> Tree:
        if wanted is not None:
            working = jax.tree.map(
                lambda a, b: jnp.where(wanted, a, b), working, self._get(slots, row)
            )
        rows = put_away(self.destination, jax.tree.map(lambda x: x[None], working))
        return jax.tree.map(
            lambda all_, x: lax.dynamic_update_slice_in_dim(all_, x, row, 0),
            slots,
            rows,
        )

    def _get(self, slots: Tree, row: Array) -> Tree:
        rows = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, row, 1), slots)
        return jax.tree.map(lambda x: x[0], bring_back(self.destination, rows))

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        scan, positions = self.scan, self._first_positions()

        def turn(carry: Any, _: None) -> tuple[Any, Env]:
            index, working, slots, sums = carry
            if keep:
                row = jnp.count_nonzero(positions <= index).astype(index.dtype) - 1
                wanted = None if self.slots == self._groups else positions[row] == index
                slots = self._put(slots, row, working, wanted)
            working, inner = self._advance(env, index, working)
            sums = {var: total + inner[var] for var, total in sums.items()}
            return (index + 1, working, slots, sums), pick(inner, scan.stacked.values())

        working, slots = _Point(state, pick(env, scan.carried)), None
        if keep:
            slots = jax.tree.map(
                lambda x: jnp.broadcast_to(x, (self.slots, *x.shape)), working
            )
            slots = put_away(self.destination, slots)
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
        scan, groups = self.scan, self._groups
        moving = [var for var in scan.carried if is_inexact(var.aval)]
        of_finals = or_zeros(cotangents, [scan.carried[var].last for var in moving])
        of_sides = pick(cotangents, [*scan.summed.values(), *scan.stacked.values()])
        wanted = [
            var for var in scan.inputs if var in active and var not in scan.carried
        ]
        stacks = set(scan.sliced.values())

        def differentiate(
            index: Array, working: Tree, cotangent: Tree
        ) -> tuple[Tree, Tree, Env]:
            part, inner = self._one_group(env, index, working.carried)
            start = _start(scan, index * self.group, self.group, scan.length)
            found = cotangent.carried | {
                var: x
                if var in scan.summed.values()
                else lax.dynamic_slice_in_dim(x, start, self.group)
                for var, x in of_sides.items()
            }
            state = reread(working.state)
            of_state = replay(
                [part], inner, {*wanted, *moving}, state, cotangent.state, found
            )
            of_carried = {scan.carried[var].last: found[var] for var in moving}
            return working, _Point(of_state, of_carried), pick(found, wanted)

        def advance(
            index: Array, working: Tree, cotangent: Tree
        ) -> tuple[Tree, Tree, Env]:
            part = {
                var: lax.slice_in_dim(x, 0, self.group) if var in stacks else x
                for var, x in or_zeros({}, wanted).items()
            }
            working = working._replace(state=reread(working.state))
            return self._advance(env, index, working)[0], cotangent, part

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
            start = _start(scan, index * self.group, self.group, scan.total)
            of_given = {
                var: _add_at(total, terms[var], start)
                if var in stacks
                else total + terms[var]
                for var, total in now.of_given.items()
            }
            return now._replace(cotangent=cotangent, of_given=of_given), None

        positions = self._first_positions()
        machine = _Machine(
            target=jnp.int32(groups - 1),
            depth=jnp.sum(positions < groups, dtype=jnp.int32) - 1,
            positions=positions,
            ahead=jnp.int32(0),
            slots=kept,
            working=None if self.slots == groups else self._get(kept, jnp.int32(0)),
            cotangent=_Point(of_state, of_finals),
            of_given=or_zeros({}, wanted),
        )
        # The schedule for one more group, whose first advances the forward has made.
        end, _ = lax.scan(
            turn, machine, length=binomial.advances(groups + 1, self.slots)
        )
        of_state, of_finals = end.cotangent
        add_cotangents(cotangents, end.of_given.items())
        add_cotangents(
            cotangents, ((var, of_finals[scan.carried[var].last]) for var in moving)
        )
        return cast(Streams, of_state)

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


def _add_at(total: Array, term: Array, start: Array) -> Array:
    present = lax.dynamic_slice_in_dim(total, start, len(term))
    return lax.dynamic_update_slice_in_dim(total, present + term, start, 0)
