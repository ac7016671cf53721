"""A region as loops over tiles, each of which is recomputed for its backward."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax

from revcore._base.types import Array
from revcore._strategies import tiling

from .. import _private
from .._arrays import is_inexact
from .._trace.graph import Graph, Op, Role, Value
from .axes import Axis, Tile, as_sums, axes_of
from .proof import Goal, Part, Proof, Unproven, prove
from .regions import Region

_MOST_WORK = 2.5  # Times the region's own. Tiles by rows and by columns take two.


class NoTiles(Exception):
    """Its argument says why."""


@final
@dataclass(frozen=True, eq=False)
class Loop:
    """Makes the goals of a proof from its inputs.

    Attributes:
        large: Inputs with so many elements are sliced in the loop, which saves a copy.
    """

    proof: Proof
    tile: Tile
    large: int

    def __call__(self, *arrays: Array) -> list[Array]:
        proof, tile = self.proof, self.tile
        given = dict(zip(proof.inputs, arrays, strict=True))
        stacks = {
            i: _stacked(tile, axis, x)
            for i, ((value, axis), x) in enumerate(given.items())
            if axis and value.size < self.large
        }
        twins = {
            part: x.astype(_wider(x))
            for part, x in given.items()
            if not part[1]
            and _wider(x) != x.dtype
            and tiling.sums_in_float32(tile.count)
        }

        def operand(here: Tile, part: Part) -> Array:
            x, axis = given[part], part[1]
            if axis:
                return jnp.take(x, here.positions(axis), axis.dim, mode="clip")
            if part in twins:
                # Its gradient is summed in the twin, which is never made.
                return _private.standing_for(x, twins[part].astype(x.dtype))
            return x

        @partial(jax.checkpoint, prevent_cse=False)
        def one_tile(index: Array, own: dict[int, Array]) -> list[Array]:
            here = tile.at(index)
            parts = enumerate(given)
            return proof(
                here, (own[i] if i in own else operand(here, p) for i, p in parts)
            )

        def step(sums: dict[int, Array], xs: Any) -> Any:
            made = dict(enumerate(one_tile(*xs)))
            return {i: x + made.pop(i) for i, x in sums.items()}, made

        zeros = {
            i: _private.zeros(goal.value.aval).astype(_wider(goal.value.aval))
            for i, goal in enumerate(proof.goals)
            if goal.axis is None
        }
        # Or JAX would find what is constant in an outer loop, and keep it for all tiles.
        indices = jnp.arange(tile.count, dtype="int32")
        for x in filter(is_inexact, arrays):
            indices = _private.tied(indices, lax.stop_gradient(x))
        stacks = {i: _private.tied(x, indices) for i, x in stacks.items()}
        sums, made = lax.scan(step, zeros, (indices, stacks))
        return [
            _joined(tile, axis, made[i]) if axis else sums[i].astype(value.aval.dtype)
            for i, (value, axis, _) in enumerate(proof.goals)
        ]


def _wider(x: Any) -> Any:
    return jnp.dtype("float32") if is_inexact(x) and x.dtype.itemsize < 4 else x.dtype


def _factors(shape: Sequence[int], axis: Axis, *rows: int) -> tuple[list[int], int]:
    """`shape`, with the axis as `rows` between its other factors, and where they start."""
    outer, inner = ([n] if n > 1 else [] for n in (axis.outer, axis.inner))
    before = [*shape[: axis.dim], *outer]
    return [*before, *rows, *inner, *shape[axis.dim + 1 :]], len(before)


def _stacked(tile: Tile, axis: Axis, x: Array) -> Array:
    """Its tiles, along a new first axis."""
    whole = x.shape
    shape, dim = _factors(whole, axis, axis.total)
    x = lax.slice_in_dim(
        x.reshape(shape), axis.offset, axis.offset + tile.length, axis=dim
    )
    if tile.is_padded:
        last = lax.stop_gradient(lax.index_in_dim(x, tile.length - 1, dim))
        shape[dim] = tile.count * tile.size - tile.length
        x = lax.concatenate([x, jnp.broadcast_to(last, shape)], dim)
    x = x.reshape(_factors(whole, axis, tile.size, tile.count)[0])
    return jnp.moveaxis(x, dim + 1, 0).reshape(tile.count, *tile.shape(whole, axis))


def _joined(tile: Tile, axis: Axis, tiles: Array) -> Array:
    own = tiles.shape[1:]
    shape, dim = _factors(own, axis, tile.size)
    x = jnp.moveaxis(tiles.reshape(tile.count, *shape), 0, dim + 1)
    x = x.reshape(_factors(own, axis, tile.size * tile.count)[0])
    whole = replace(tile, size=tile.length).shape(own, axis)
    return lax.slice_in_dim(x, 0, tile.length, axis=dim).reshape(whole)


def in_tiles(region: Region, shrink: int) -> tuple[Graph, list[Loop]]:
    """A graph with the region's inputs and outputs, and its loops, or `NoTiles`.

    Args:
        shrink: How many times smaller than usual the tiles are to be.
    """
    graph, widest = region.graph, region.widest
    weights = [value.nbytes for value in graph.inputs if value.role is Role.WEIGHT]
    edge = max(value.nbytes for value in (*region.entering, *graph.outputs))
    count = shrink * tiling.tile_count(widest.nbytes, edge, max(weights, default=0))
    loops = _loops(region, count)
    whole = sum(value.size for value in region.wide)
    if sum(loop.proof.work(region.wide) for loop in loops) > _MOST_WORK * whole:
        raise NoTiles("its results would need too many loops")
    if _splits_a_cotangent(loops):
        raise NoTiles("a `custom_vjp` in it would get its cotangent in parts")
    inner = min(sum(value.nbytes for value in region.wide), 2 * widest.nbytes)
    fewest = min(loop.tile.count for loop in loops)
    if not tiling.tiles_pay(inner, fewest, max(map(_gradient_bytes, loops))):
        raise NoTiles("the sums of its weights' gradients would take what tiles save")
    ops = [*(op for op in graph.ops if op not in region.own), *map(_as_op, loops)]
    return Graph(graph.inputs, ops, graph.outputs).pruned(), loops


def _loops(region: Region, count: int) -> list[Loop]:
    """In the order in which they run. Each has about `count` tiles."""
    loops, missing = list[Loop](), list(region.graph.outputs)
    while missing:
        length, proof = _best_proof(region, missing, count)
        ways = Counter(op for op, axis, _ in proof.steps if axis)
        size = tiling.tile_rows(length, count * max(ways.values(), default=1))
        tile = Tile(length, -(-length // size), size)
        loops.insert(0, Loop(proof, tile, region.widest.size // 2))
        made = {goal.value for goal in proof.goals}
        missing = [value for value in missing if value not in made]
        missing = list(dict.fromkeys(missing + _earlier(region, proof)))
    return loops


def _splits_a_cotangent(loops: list[Loop]) -> bool:
    """A backward need not be linear, so it must see each of its rows exactly once."""
    uses = [
        (op, axis is not None and axis.total == loop.tile.length)
        for loop in loops
        for op, axis, _ in loop.proof.steps
        if op.name == "custom_vjp_call"
    ]
    return len(dict(uses)) < len(uses) or not all(is_whole for _, is_whole in uses)


def _earlier(region: Region, proof: Proof) -> list[Value]:
    """The region's own values that a loop takes as inputs."""
    makers = region.graph.makers
    return [value for value, _ in proof.inputs if makers.get(value) in region.own]


def _gradient_bytes(loop: Loop) -> int:
    """Of the sums of its whole inputs' gradients, and of the largest term of those."""
    whole = [v for v, axis in loop.proof.inputs if not axis and is_inexact(v.aval)]
    widens = tiling.sums_in_float32(loop.tile.count)
    sizes = [v.size * _wider(v.aval).itemsize if widens else v.nbytes for v in whole]
    return sum(sizes) + max(sizes, default=0)


def _as_op(loop: Loop) -> Op:
    inputs = [value for value, _ in loop.proof.inputs]
    return Op("tiles", inputs, [goal.value for goal in loop.proof.goals], loop, object)


def _best_proof(region: Region, values: list[Value], count: int) -> tuple[int, Proof]:
    """For as many of `values` as one loop can make, and the rows of that loop."""
    graph, obstacles = region.graph, Counter[Op]()

    def proofs(value: Value, length: int) -> Iterable[Proof]:
        goals = [Goal(value, axis) for axis in axes_of(value.shape, length)]
        goals += (
            Goal(value, None, own) for own in as_sums(graph.makers[value], length)
        )
        for goal in goals:
            try:
                yield prove(graph, [goal], region)
            except Unproven as error:
                obstacles[error.args[0]] += 1

    def rank(found: tuple[int, Proof]) -> tuple[float, ...]:
        length, proof = found
        sums = sum(goal.value.size for goal in proof.goals if goal.terms)
        served = {*(goal.value for goal in proof.goals), *_earlier(region, proof)}
        cost = sum(op.cost for op, _, _ in proof.steps if op.outputs[0] in region.wide)
        return -min(length, count), -len(served & set(values)), cost, sums, -length

    values = sorted(
        values, key=lambda value: graph.makers[value].name == "stop_gradient"
    )
    found = []
    for length in sorted({n for value in region.wide for n in value.shape if n > 1}):
        first, *others = (list(proofs(value, length)) for value in values)
        for proof in first:
            for value, options in zip(values[1:], others, strict=True):
                if options and value not in _earlier(region, proof):
                    both = (
                        prove(graph, [*proof.goals, *o.goals], region) for o in options
                    )
                    proof = min(both, key=lambda proof: rank((length, proof))[2:])
            found.append((length, proof))
    if not found:
        name = max(
            obstacles, key=obstacles.__getitem__, default=graph.makers[values[0]]
        ).name
        raise NoTiles(f"no axis could be proved independent through `{name}`")
    return min(found, key=rank)
