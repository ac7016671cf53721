"""The backward of listed nodes from their true input, with a few states and no inverse.

A compiler reserves its memory and compiles its code for healthy runs too. So neither may
grow faster than the list's own: nodes that hand on states of one type are rolled into a
loop, which picks each node by its index.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.state import Streams
from revcore._base.types import Array, Tree
from revcore._numerics.guard import Guard
from revcore._strategies.repair import RESERVED_SLOTS

from .. import _private
from .._fences import fence, when
from .._trace.variables import Env, Var, pick
from .._views import planes_only, widened
from .stack import Shelf, Stack, binomially, reach
from .step import Backward, ReversibleNode, inputs_of, outputs_of, record

_FEWEST_ROLLED = 3


class _Unit(NamedTuple):
    """Neighbouring nodes, and what each has saved."""

    nodes: Sequence[ReversibleNode]
    saved: Sequence[Tree]


def advanced(nodes: Sequence[ReversibleNode], env: Env, state: Streams) -> Streams:
    """The state after `nodes`, with the forward's bits."""
    return planes_only(record(nodes, dict(env), widened(state), Guard("ignore"))[0])


def or_zeros(cotangents: Env, vars_: Iterable[Var]) -> Env:
    return {
        var: cotangents[var]
        if var in cotangents
        else _private.zeros(_private.cotangent_type(var.aval))
        for var in vars_
    }


def redo(
    nodes: Sequence[ReversibleNode],
    backward: Backward,
    state: Streams,
    cotangent: Streams,
    saved: Sequence[Tree],
) -> Streams:
    """`ReversibleNode.redo` for a list. Its `state` may be narrowed."""
    if len(nodes) == 1:
        return nodes[0].redo(backward, widened(state), cotangent, saved[0])
    types = [
        _type_of(jax.eval_shape(widened, state)),
        *(_type_of(n.result) for n in nodes),
    ]
    parts, start = [], 0
    while start < len(nodes):
        cuts = [i for i in range(start, len(types)) if types[i] == types[start]]
        cuts = cuts if len(cuts) > _FEWEST_ROLLED else [start, start + 1]
        parts.append(
            [_Unit(nodes[a:b], saved[a:b]) for a, b in itertools.pairwise(cuts)]
        )
        start = cuts[-1]
    return _by_halves(parts, backward, state, cotangent)


def _type_of(state: Streams) -> Tree:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _by_halves(
    parts: list[list[_Unit]], backward: Backward, state: Streams, cotangent: Streams
) -> Streams:
    if len(parts) == 1 and len(parts[0]) > 1:
        return _rolled(parts[0], backward, state, cotangent)
    if len(parts) == 1:
        return redo(parts[0][0].nodes, backward, state, cotangent, parts[0][0].saved)
    head, tail = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    earlier, later = (
        [node for part in half for unit in part for node in unit.nodes]
        for half in (head, tail)
    )
    middle = advanced(earlier, backward.env, state)
    state = earlier[0].needed(state) if len(earlier) == 1 else state
    middle = later[0].needed(middle) if len(later) == 1 else middle
    # Or XLA would keep what the advance has computed, or put the rest off.
    state, middle, cotangent = fence((state, middle, cotangent))
    cotangent = _by_halves(tail, backward, middle, cotangent)
    own = pick(backward.cotangents, inputs_of(later))
    state, cotangent, own = fence((state, cotangent, own))
    backward.cotangents.update(own)
    return _by_halves(head, backward, state, cotangent)


def _rolled(
    units: list[_Unit], backward: Backward, first: Streams, cotangent: Streams
) -> Streams:
    env, found, length = backward.env, backward.cotangents, len(units)
    shelf = Shelf(min(backward.slots, length), None, lambda: planes_only(first))
    stride = binomially(length, shelf.count)
    nodes = [node for unit in units for node in unit.nodes]
    flowing = backward.active.intersection(
        var for unit in units for var in inputs_of(unit.nodes)
    )
    touched = [
        flowing.intersection([*inputs_of(unit.nodes), *outputs_of(unit.nodes)])
        for unit in units
    ]

    def advance(index: Array, state: Streams) -> Streams:
        def one(i: int, state: Streams, _: Env) -> tuple[Streams, Env]:
            return advanced(units[i].nodes, env, state), {}

        return _picked(index, range(length - 1), [set()] * length, one, state, {})[0]

    def turn(count: Array, carry: tuple[Stack, Streams, Env]) -> Tree:
        index = length - 1 - count
        state, stack = reach(shelf, advance, carry[0], index, stride)
        if all(len(unit.nodes) == 1 for unit in units):
            needs = [unit.nodes[0].needed(state) for unit in units]
            state = max(needs, key=lambda own: len(jax.tree.leaves(own)))

        def one(i: int, cotangent: Streams, totals: Env) -> tuple[Streams, Env]:
            own = backward._replace(cotangents=found | totals, slots=RESERVED_SLOTS)
            cotangent = redo(units[i].nodes, own, state, cotangent, units[i].saved)
            return cotangent, totals | pick(own.cotangents, totals)

        return stack, *_picked(index, range(length), touched, one, *carry[1:])

    start = (
        shelf.started(planes_only(first), length),
        cotangent,
        or_zeros(found, flowing),
    )
    _, cotangent, totals = lax.fori_loop(jnp.int32(0), jnp.int32(length), turn, start)
    found.update(totals)
    for var in outputs_of(nodes):
        found.pop(var, None)
    return cotangent


def _picked(
    index: Array,
    choices: range,
    touched: Sequence[set[Var]],
    fn: Callable[[int, Streams, Env], tuple[Streams, Env]],
    streams: Streams,
    totals: Env,
) -> tuple[Streams, Env]:
    """`fn(index, streams, totals)` in place, found by bisection.

    Args:
        touched: The totals that each choice may change.
    """
    if len(choices) == 1:
        return fn(choices[0], streams, totals)
    for half in choices[: len(choices) // 2], choices[len(choices) // 2 :]:
        streams, own = when(
            (half.start <= index) & (index < half.stop),
            lambda carry, half=half: _picked(index, half, touched, fn, *carry),
            (streams, pick(totals, set().union(*(touched[i] for i in half)))),
        )
        totals = totals | cast(Env, own)
    return streams, totals
