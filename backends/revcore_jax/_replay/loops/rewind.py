"""Going back through a loop from a stack of kept states, in trips of run-time length."""

import abc
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Function, Tree

from ... import _private
from ..._arrays import dense, flatten, is_inexact
from ..._trace.jaxpr import add_cotangents
from ..._trace.variables import Env, Var, pick
from ..redo import or_zeros
from ..stack import Stack, Stride, reach
from .groups import ByGroups, GroupGradients, Point


class Cursor(NamedTuple):
    """A backward before it turns to the group `index`.

    XLA schedules a loop's body in the order of its carry. This is the order of a transposed
    `lax.scan`, and so a pass takes the buffers that it takes there.
    """

    index: Array
    totals: Env
    cotangent: Point


def step_back(
    loop: ByGroups,
    env: Env,
    back: GroupGradients,
    now: Cursor,
    stack: Stack,
    stride: Stride,
) -> tuple[Cursor, Stack]:
    """Differentiate one group from its true input."""

    def advance(index: Array, point: Point) -> Point:
        return loop.thinned(loop.advance(env, index, loop.restored(point))[0])

    working, stack = reach(loop.shelf, advance, stack, now.index, stride)
    cotangent, terms = back.replay(now.index, working, now.cotangent)
    now = Cursor(now.index - 1, back.add(now.totals, now.index, terms), cotangent)
    return now, stack


def rewind(
    loop: ByGroups,
    env: Env,
    back: GroupGradients,
    of_state: Streams,
    stack: Stack,
    count: Array,
    stride: Stride,
) -> Streams:
    """The backward of the first `count` groups."""
    end, _ = lax.while_loop(
        lambda carry: carry[0].index >= 0,
        lambda carry: step_back(loop, env, back, *carry, stride),
        (Cursor(count - 1, back.zeros(), back.first(of_state)), stack),
    )
    return back.finish(end.cotangent, end.totals)


@dataclass(frozen=True, eq=False)
class Rewinding(ByGroups):
    """A loop of known length whose backward runs `while_loop`s.

    Those have no reverse mode. So where the backward is itself differentiated in reverse,
    the plain one from the first state stands in for it.
    """

    @abc.abstractmethod
    def _rewind(
        self, env: Env, back: GroupGradients, kept: Tree, of_state: Streams
    ) -> Streams:
        """`_reverse`, to first order."""

    def _for_tangents(self) -> "Rewinding":
        """The loop whose backward is differentiated in forward mode."""
        return self

    def _plainly(
        self, env: Env, back: GroupGradients, kept: Tree, of_state: Streams
    ) -> Streams:
        first, index = (
            Point(self._first(kept), pick(env, self.scan.carried)),
            jnp.int32(0),
        )
        cotangent, terms = back.replay(index, first, back.first(of_state))
        return back.finish(cotangent, back.add(back.zeros(), index, terms))

    def _reverse(
        self, env: Env, active: set[Var], kept: Tree, of_state: Streams, cotangents: Env
    ) -> Streams:
        wanted = [var for var in self.inputs if var in active]

        def backward(loop: Rewinding, how: Function, operands: Tree) -> Tree:
            env, kept, of_state, given = operands
            back = GroupGradients(loop, env, active, found := dict(given))
            return how(env, back, kept, of_state), or_zeros(found, wanted)

        pushed = self._for_tangents()
        of_state, terms = differentiated_as(
            partial(backward, self, self._rewind),
            partial(backward, pushed, pushed._rewind),
            partial(backward, replace(self, group=self.scan.length), self._plainly),
            (
                env,
                kept,
                of_state,
                {v: cotangents.pop(v) for v in self.outputs if v in cotangents},
            ),
        )
        add_cotangents(cotangents, terms.items())
        return cast(Streams, of_state)


def differentiated_as(
    fn: Function, pushed: Function, pulled: Function, argument: Tree
) -> Tree:
    """`fn(argument)`, with the forward and the reverse mode of two equal functions."""
    operands, rebuild = flatten(argument)
    outputs, structure = jax.tree.flatten(fn(lax.stop_gradient(argument)))

    def tangents(
        outputs: list[Array], operands: list[Array], _: Tree, given: Tree
    ) -> Tree:
        moving = {i: t for i, t in given.items() if is_inexact(t)}
        indices, like = list(moving), dict(enumerate(map(jax.typeof, outputs)))

        def around(f: Function, operands: list[Array]) -> tuple[Function, Tree]:
            def varied(own: dict[int, Array]) -> Tree:
                result = f(rebuild([own.get(i, x) for i, x in enumerate(operands)]))
                return dict(enumerate(jax.tree.leaves(result)))

            return varied, {i: jnp.asarray(operands[i]) for i in indices}

        def push(operands: list[Array], moving: Tree) -> Tree:
            varied, at = around(pushed, operands)
            return jax.jvp(varied, (at,), (moving,))[1]

        def pull(operands: list[Array], cotangents: Tree) -> Tree:
            return jax.vjp(*around(pulled, operands))[1](
                jax.tree.map(dense, cotangents)
            )[0]

        return _private.linear_map(push, operands, pull, operands, moving, like)

    return jax.tree.unflatten(structure, _private.derived(outputs, operands, tangents))
