"""Proving that some results can be made in tiles, backwards from those results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, final

import jax
import jax.numpy as jnp

from revcore._base.types import Array

from .. import _private
from .._arrays import is_inexact
from .._trace.graph import CUSTOM, Graph, Op, Role, Value, derivative, flatten
from .axes import RULES, Axes, Axis, Recipe, Tile
from .regions import Region

Part: TypeAlias = tuple[Value, Axis | None]
"""A tile of a value, or with no axis all of it."""
_Moving: TypeAlias = dict[int, Axis | None]


class Goal(NamedTuple):
    """A value that a loop makes: tile by tile along an `axis`, or as a sum of `terms`."""

    value: Value
    axis: Axis | None
    terms: Recipe | None = None


class Unproven(Exception):
    """Its argument is the operation that is in the way."""


@final
@dataclass(frozen=True, eq=False)
class Proof:
    """How to make one tile of some goals.

    Attributes:
        inputs: What comes from outside the loop.
        steps: Each operation, the axis of its results, and how to make those.
        results: For each goal, its operands if it is a sum, or else itself.
    """

    goals: Sequence[Goal]
    inputs: list[Part]
    steps: list[tuple[Op, Axis | None, Recipe]]
    results: list[list[Part]]

    def __call__(self, tile: Tile, arrays: Iterable[Array]) -> list[Array]:
        env = dict(zip(self.inputs, arrays, strict=True))

        def read(parts: Iterable[Part]) -> list[Array]:
            return [env.get(part, part[0].literal) for part in parts]

        for op, axis, recipe in self.steps:
            made = recipe.run(tile, *read(zip(op.inputs, recipe.axes, strict=True)))
            env.update(zip(((v, axis) for v in op.outputs), made, strict=True))
        return [
            (goal.terms.run(tile, *read(own)) if goal.terms else read(own))[0]
            for goal, own in zip(self.goals, self.results, strict=True)
        ]

    def work(self, values: set[Value]) -> int:
        """How many elements of these values all its tiles make."""
        return sum(v.size for op, _, _ in self.steps for v in op.outputs if v in values)


def prove(graph: Graph, goals: Sequence[Goal], region: Region | None = None) -> Proof:
    """Raises `Unproven` if that needs a missing rule, or all of a region's wide value.

    Operations that are not the region's own run in the loop if they can, or else before it.
    The code of a custom rule has no region, and all of it must run in the loop.
    """
    for op in graph.ops:
        if op.happens_once:
            raise Unproven(op)
    results = [
        list(zip(graph.makers[g.value].inputs, g.terms.axes, strict=True))
        if g.terms
        else [(g.value, g.axis)]
        for g in goals
    ]
    wanted = defaultdict[Value, dict[Axis | None, None]](dict)
    for value, axis in (part for own in results for part in own):
        wanted[value][axis] = None
    steps, made = [], set[Part]()
    for op in reversed(graph.ops):
        for axis in dict.fromkeys(a for v in op.outputs for a in wanted.get(v, ())):
            if (recipe := _recipe(op, axis, region)) is not None:
                steps.append((op, axis, recipe))
                made.update((value, axis) for value in op.outputs)
                for value, own in zip(op.inputs, recipe.axes, strict=True):
                    wanted[value][own] = None
    inputs = [
        (value, axis)
        for value, axes in wanted.items()
        for axis in axes
        if (value, axis) not in made and (axis or value.literal is None)
    ]
    return Proof(goals, inputs, steps[::-1], results)


def _recipe(op: Op, axis: Axis | None, region: Region | None) -> Recipe | None:
    """`None` for an operation that runs before the loop."""
    is_wide = region is not None and not region.wide.isdisjoint(op.outputs)
    is_optional = region is not None and op not in region.own
    if axis is None and is_wide:
        raise Unproven(op)
    if is_optional and (axis is None) == (op.role is Role.FREE):
        return None
    if region is not None and axis is None and op.name == "stop_gradient":
        return None  # Such as each column's largest score. An earlier loop makes it.
    if axis is None:
        return Recipe([None] * len(op.inputs), lambda _, *operands: op.run(*operands))
    if op.name in CUSTOM:
        recipe = _custom(op, axis, is_nested=region is None)
    else:
        recipe = RULES[op.name](op, axis) if op.name in RULES else None
    if recipe is None and not is_optional:
        raise Unproven(op)
    return recipe


class _Code(NamedTuple):
    """One half of a custom rule, on tiles."""

    inputs: Sequence[Value]
    proof: Proof

    @classmethod
    def of(cls, closed: Any, results: Axes) -> "_Code | None":
        """`None` unless it needs each of its inputs in only one way."""
        graph = flatten(*_private.without_constants(closed))
        try:
            proof = prove(graph, list(map(Goal, graph.outputs, results)))
        except Unproven:
            return None
        values = {value for value, _ in proof.inputs}
        is_plain = len(values) == len(proof.inputs) and values <= set(graph.inputs)
        return cls(graph.inputs, proof) if is_plain else None

    def axes(self, unused: Axes) -> Axes:
        needs = dict(self.proof.inputs)
        return list(map(needs.get, self.inputs, unused))

    def __call__(self, tile: Tile, *arrays: Array) -> list[Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        return self.proof(tile, (given[value] for value, _ in self.proof.inputs))


def _custom(op: Op, axis: Axis, *, is_nested: bool) -> Recipe | None:
    """A custom rule stays one, so its forward and its derivative must both be proved.

    A derivative often calls its own function. That call's rule is proved only if a higher
    derivative asks for it.
    """
    shape, results = op.outputs[0].shape, [axis] * len(op.outputs)
    is_uniform = all(v.shape == shape and is_inexact(v.aval) for v in op.outputs)
    if not is_uniform or op.params["num_consts"] or op.params["symbolic_zeros"]:
        return None
    if (forward := _Code.of(op.params["call_jaxpr"], results)) is None:
        return None
    axes = forward.axes([axis if v.shape == shape else None for v in op.inputs])
    moving = {i: axes[i] for i, v in enumerate(op.inputs) if is_inexact(v.aval)}
    is_forward = op.name == "custom_jvp_call"
    ends = list(moving.values()), results
    takes, gives = ends if is_forward else ends[::-1]

    @cache
    def backward() -> _Code | None:
        closed, given = derivative(op.equation), [*axes, *takes]
        code = closed and _Code.of(closed, gives)
        return code if code and code.axes(given) == given else None

    def rule() -> _Code:
        if (code := backward()) is None:
            raise NotImplementedError(
                "revcore.jax.wrap has tiled a custom rule whose higher derivative mixes "
                "rows. Take that derivative of the function that is not wrapped."
            )
        return code

    if not is_nested and backward() is None:
        return None
    lowered = _with_jvp if is_forward else _with_vjp
    return Recipe(axes, partial(lowered, forward, rule, moving))


def _with_jvp(
    forward: _Code, rule: Callable[[], _Code], moving: _Moving, tile: Tile, *xs: Array
) -> list[Array]:
    @jax.custom_jvp
    def call(index: Array, xs: Sequence[Array]) -> list[Array]:
        return forward(tile.at(index), *xs)

    @call.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        (index, xs), own = primals, [tangents[1][i] for i in moving]
        return call(index, xs), rule()(tile.at(index), *xs, *own)

    return call(tile.index, xs)


def _with_vjp(
    forward: _Code, rule: Callable[[], _Code], moving: _Moving, tile: Tile, *xs: Array
) -> list[Array]:
    @jax.custom_vjp
    def call(index: Array, xs: Sequence[Array]) -> list[Array]:
        return forward(tile.at(index), *xs)

    def backward(kept: Any, cotangents: list[Array]) -> Any:
        # A rule need not be linear, so nothing may count twice: no row, and no whole input.
        here = tile.at(kept[0])
        found = zip(moving.items(), rule()(here, *kept[1], *cotangents), strict=True)
        own = {
            i: here.where_real(axis, x, jnp.zeros_like(x))
            if axis
            else jnp.where(here.index == 0, x, 0)
            for (i, axis), x in found
        }
        return None, tuple(map(own.get, range(len(kept[1]))))

    call.defvjp(lambda *primals: (call(*primals), primals), backward)
    return call(tile.index, xs)
