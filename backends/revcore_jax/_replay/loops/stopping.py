"""A loop that ends when its state's last stream is false, in every example."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._strategies.loops import forward_slots, next_stop, stopping_stride

from ... import _private
from ..._axes import anywhere
from ..._trace.variables import Env, Var, pick
from ..stack import Stack
from .groups import ByGroups, GroupGradients, Point
from .rewind import rewind


class _Progress(NamedTuple):
    index: Array
    working: Point
    stacked: Env


@final
@dataclass(frozen=True, eq=False)
class Stopping(ByGroups):
    """It keeps states as `revcore._strategies.loops` says, in groups of one pass."""

    has_reverse_mode = False

    def _goes_on(self, limit: Array | int, now: _Progress) -> Array:
        return (now.index < limit) & anywhere([now.working.state[-1]])

    def _until(self, env: Env, limit: Array | int, now: _Progress) -> _Progress:
        def one_pass(now: _Progress) -> _Progress:
            working, inner = self.advance(env, now.index, now.working)
            stacked = self.with_rows(now.stacked, now.index, inner)
            return _Progress(now.index + 1, working, stacked)

        return lax.while_loop(partial(self._goes_on, limit), one_pass, now)

    def _sweep(self, env: Env, state: Streams, *, keep: bool) -> tuple[Streams, Tree]:
        scan, most, kept = self.scan, self.scan.length, None
        stacked = {var: _private.zeros(var.aval) for var in scan.stacked.values()}
        now = _Progress(jnp.int32(0), Point(state, pick(env, scan.carried)), stacked)
        filled = forward_slots(most, self.slots)

        def leg(carry: Any) -> Any:
            now, stride, slots, positions = carry
            row = now.index % filled
            slots, positions = (
                self.shelf.put(slots, row, self.thinned(now.working), None),
                positions.at[row].set(now.index),
            )
            stop, stride = next_stop(jnp, most, filled, now.index, stride)
            return (
                self._until(env, jnp.minimum(stop, most), now),
                stride,
                slots,
                positions,
            )

        if keep:
            positions = jnp.full(self.slots, most, jnp.int32)
            now, _, slots, positions = lax.while_loop(
                lambda carry: self._goes_on(most, carry[0]),
                leg,
                (
                    now,
                    jnp.int32(1),
                    self.shelf.filled_with(self.thinned(now.working)),
                    positions,
                ),
            )
            kept = Stack.of(slots, positions, most), now.index
        else:
            now = self._until(env, most, now)
        env.update(now.stacked)
        env.update(
            {last: now.working.carried[var] for var, (_, last) in scan.carried.items()}
        )
        return now.working.state, kept

    def _first(self, kept: Tree) -> Streams:
        return self.restored(self.shelf.get(kept[0].slots, jnp.int32(0))).state

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        back, (stack, count) = GroupGradients(self, env, active, cotangents), kept
        stride = partial(stopping_stride, jnp, self.scan.length, self.slots)
        return rewind(self, env, back, of_state, stack, count, stride)
