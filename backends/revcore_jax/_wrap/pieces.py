"""Cutting a graph into pieces, each of which keeps only its inputs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast, final

import jax
from jax.custom_derivatives import SymbolicZero

from revcore._base.types import Array, Function, Tree
from revcore._offload.destination import Destination
from revcore._strategies import tiling
from revcore._strategies.cuts import (
    Life,
    best_cuts,
    binomial_spans,
    cuts_pay,
    within_reach,
)

from .. import _private
from .._arrays import is_inexact
from .._fences import fenced
from .._offload import between, bring_back, put_away
from .._trace import analysis
from .._trace.graph import Graph, Op, Role, Value, traced
from .._trace.primitives import LINEAR


class Piece(NamedTuple):
    """Some operations of a cut graph, and the bytes of activations that they take in."""

    ops: list[Op]
    kept: int
    work: int
    is_recomputed: bool = False

    @property
    def cost(self) -> float:
        return sum(op.cost for op in self.ops)

    @property
    def extra(self) -> float:
        return self.is_recomputed * self.cost + sum(op.extra for op in self.ops)


def work_of(graph: Graph) -> dict[Op, int]:
    """About the bytes that plain autodiff keeps for each operation."""
    needed = {
        value
        for op in graph.ops
        if op.name not in LINEAR
        for value in op.inputs
        if value.role is not Role.WEIGHT
    }
    return {
        op: op.work + sum(value.nbytes for value in op.outputs if value in needed)
        for op in graph.ops
    }


@final
class Cutter:
    """Cuts graphs. Equal pieces, in any of them, share one trace.

    Attributes:
        slots: If given, no more pieces' inputs are kept at once.
    """

    def __init__(self, slots: int | None, destination: Destination | None) -> None:
        self._slots, self._destination = slots, destination
        self._shared: dict[Hashable, Function] = {}

    def cut(
        self,
        graph: Graph,
        stands_alone: Callable[[Op], bool],
        spare: int | None,
        gain: int,
    ) -> tuple[Graph, list[Piece]]:
        """The same function, and its pieces.

        Args:
            spare: The last piece is not recomputed, nor are those before it that fit in so
                many more bytes. With `None`, all are.
            gain: It is cut only if that makes its peak so many times lower.
        """
        work, readers = work_of(graph), _readers(graph)
        slots = self._slots if gain == 1 else None
        # Unless a head's backward is fenced, XLA:GPU starts a loop's gradients first.
        has_loop = any(op.work and stands_alone(op) for op in graph.ops)

        def piece(ops: list[Op]) -> Piece:
            inputs = Graph.of(ops, []).inputs
            kept = sum(value.nbytes for value in inputs if value.role is Role.ACTIVE)
            return Piece(ops, kept, sum(map(work.__getitem__, ops)))

        def pieces_of(run: list[Op]) -> list[Piece]:
            """None, if recomputing it would gain too little."""
            total = sum(sizes := [work[op] for op in run])
            if total <= tiling.LEAST_BYTES:
                return []
            cuts = best_cuts(sizes, _lives(run), finest=slots is not None)
            is_head = has_loop and any(op.name == "tiles" for op in run)
            if slots is None and not is_head and not cuts_pay(total, gain * cuts.peak):
                return [piece(run)] if spare is None else []
            stops = within_reach(cuts.stops, slots) if slots else cuts.stops
            return [piece(run[a:b]) for a, b in itertools.pairwise([0, *stops])]

        def spans(pieces: list[Piece], slots: int) -> Iterator[Op]:
            """An operation for each span that is recomputed from one input."""
            for start, stop, own in binomial_spans(len(pieces) + 1, slots):
                *first, last = pieces[start:stop]
                whole = [op for piece in pieces[start:stop] for op in piece.ops]
                ops = [*spans(first, own), *last.ops]
                yield self._recomputed(graph.part(ops, _leaving(whole, readers)))

        active = [op for op in graph.ops if op.role is Role.ACTIVE]
        runs = [
            (alone, [*own]) for alone, own in itertools.groupby(active, stands_alone)
        ]
        ops: list[Op] = []
        pieces: list[Piece] = []
        for alone, run in reversed(runs):
            own = [] if alone else pieces_of(run)
            again = own[: len(own) - _stored(own, spare, has_loop)]
            stored = own[len(again) :] if own else [piece(run)]
            ops[:0] = (op for piece in stored for op in piece.ops)
            ops[:0] = spans(again, slots or len(again) + 1)
            pieces[:0] = (
                *(piece._replace(is_recomputed=True) for piece in again),
                *stored,
            )
            if own or stored[0].work > tiling.LEAST_BYTES:
                spare = None
        ops[:0] = (op for op in graph.ops if op.role is not Role.ACTIVE)
        return Graph(graph.inputs, ops, graph.outputs).pruned(), pieces

    def _recomputed(self, part: Graph) -> Op:
        if part.key not in self._shared:
            self._shared[part.key] = jax.jit(recomputed(part, self._destination))
        run = self._shared[part.key]
        return Op("recomputed", part.inputs, part.outputs, run, lambda: run)


def _readers(graph: Graph) -> dict[Value, set[Op | None]]:
    """`None` stands for the caller."""
    readers = defaultdict[Value, set[Op | None]](
        set, {v: {None} for v in graph.outputs}
    )
    for op in graph.ops:
        for value in op.inputs:
            readers[value].add(op)
    return readers


def _leaving(ops: list[Op], readers: dict[Value, set[Op | None]]) -> list[Value]:
    inside = set(ops)
    return [value for op in ops for value in op.outputs if not readers[value] <= inside]


def _lives(ops: Sequence[Op]) -> Iterator[Life]:
    last = {value: i for i, op in enumerate(ops) for value in op.inputs}
    for i, op in enumerate(ops):
        yield from (Life(i, last[v], v.nbytes) for v in op.outputs if v in last)


def _stored(pieces: Sequence[Piece], spare: int | None, has_loop: bool) -> int:
    """How many at the end keep their activations. The heaviest needs that room anyway."""
    if spare is None or not pieces:
        return 0
    room = pieces[-1].work if has_loop else max(piece.work for piece in pieces) * 9 // 8
    totals = itertools.accumulate(piece.work for piece in reversed(pieces))
    return sum(total <= room + spare for total in totals)


def recomputed(graph: Graph, destination: Destination | None) -> Function:
    """`jax.checkpoint(graph)`, but with a backward that XLA cannot start early.

    Its CPU compiler would otherwise run all replays first, and save nothing.
    """
    closed = traced(graph, graph.inputs)
    code = _private.without_constants(closed)
    moved = [i for i, value in enumerate(graph.inputs) if value.role is Role.ACTIVE]

    def run(*arrays: Array) -> list[Array]:
        return list(_private.evaluate(*code, arrays))

    def varied(arrays: Sequence[Array], wanted: Any, own: dict[int, Array]) -> Tree:
        results = run(*(own.get(i, x) for i, x in enumerate(arrays)))
        return {i: results[i] for i in wanted}

    def forward(*arrays: Array) -> tuple[list[Array], Tree]:
        held = put_away(destination, {i: arrays[i] for i in moved})
        _, results = between(destination, jax.lax.stop_gradient(held), run(*arrays))
        return results, dict(enumerate(arrays)) | held

    def recover(kept: dict[int, Array]) -> list[Array]:
        back = bring_back(destination, {i: kept[i] for i in moved})
        return [back.get(i, kept[i]) for i in range(len(kept))]

    def jvp(primals: Any, tangents: Any) -> Any:
        given = _nonzero(dict(enumerate(tangents)))
        moving = list(given)
        results, kept = _private.unsplit(forward, *primals)
        flags = analysis.with_tangents(
            closed, [i in given for i in range(len(primals))]
        )
        like = {i: jax.typeof(y) for i, y in enumerate(results) if flags[i]}

        def push(arrays: Any, own: dict[int, Array]) -> Tree:
            at = {i: arrays[i] for i in moving}
            return jax.jvp(partial(varied, arrays, like), (at,), (own,))[1]

        def pull(kept: dict[int, Array], cotangents: dict[int, Array]) -> Tree:
            held = {i: kept[i] for i in moved}
            held, reached = between(destination, held, _nonzero(cotangents))
            found = _fenced_gradients(backward, recover(kept | held), reached)
            return {i: found.get(i) for i in moving}

        def backward(arrays: Any, reached: dict[int, Array]) -> Tree:
            at = {i: arrays[i] for i in moving}
            return jax.vjp(partial(varied, arrays, reached), at)[1](reached)[0]

        found = _private.linear_map(push, primals, pull, kept, given, like, recover)
        zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results]
        return results, [found.get(i, zero) for i, zero in enumerate(zeros)]

    piece = jax.custom_jvp(run)
    piece.defjvp(jvp, symbolic_zeros=True)
    return piece


def _nonzero(vectors: dict[int, Any]) -> dict[int, Array]:
    return {
        i: x
        for i, x in vectors.items()
        if type(x) is not SymbolicZero and is_inexact(x)
    }


def _fenced_gradients(backward: Function, *args: Tree) -> dict[int, Array]:
    """Less those that are plainly zero, which could meet an infinite slope further back."""
    closed, shapes = jax.make_jaxpr(backward, return_shape=True)(*args)
    jaxpr, constants = _private.without_constants(closed)
    sources = analysis.dependencies(jaxpr)
    places = {key: i for i, key in enumerate(sorted(shapes)) if sources[i]}

    def nonzero(*args: Tree) -> dict[int, Array]:
        results = _private.evaluate(jaxpr, constants, jax.tree.leaves(args))
        return {key: results[i] for key, i in places.items()}

    return cast(dict[int, Array], fenced(jax.jit(nonzero), *args))
