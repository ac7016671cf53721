"""A graph under a strategy, and its gradient's compiled size."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from revcore._base.sizes import format_size
from revcore._base.types import Array, Function
from revcore._check import cotangent
from revcore._program.spans import Strategy
from revcore._strategies.planner import too_small
from revcore._strategies.strategies import Budget, Checkpoint, Store

from .. import _arrays, _private
from .._arrays import is_inexact
from .._trace.graph import Graph
from .pieces import Piece, work_of
from .rewrite import Note, Rewriter, Settings

# Ever less memory and more time: how much smaller the tiles are, and the slots.
_LEANER = (4, None), (4, 16), (8, 8), (16, 4), (16, 2)
_MOST_TRIES = 3


class Rewritten(NamedTuple):
    """A graph as it will run.

    Attributes:
        wanted: The outputs that a backward is expected to start from.
    """

    run: Function
    graph: Graph
    wanted: list[int]
    pieces: list[Piece]
    notes: list[Note]

    def gradients(self, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Those of all floating inputs, and the outputs that they are of."""
        moving = {i: x for i, x in enumerate(inputs) if is_inexact(x)}

        def outputs(own: dict[int, Array]) -> list[Array]:
            results = self.run(*(own.get(i, x) for i, x in enumerate(inputs)))
            return [results[i] for i in self.wanted]

        results, pull = jax.vjp(outputs, moving)
        seeds = [jnp.zeros_like(y) + cotangent(_arrays, y) for y in results]
        return jax.tree.leaves(pull(seeds)), results

    def compiled(self) -> Any:
        types = (value.aval for value in self.graph.inputs)
        arrays = [
            jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types
        ]
        return jax.jit(self.gradients).lower(arrays).compile()

    def peak(self) -> int:
        return int(self.compiled().memory_analysis().temp_size_in_bytes)

    def noting(self, text: str) -> "Rewritten":
        return self._replace(notes=[*self.notes, Note(text, changed=False)])


def rewritten(graph: Graph, results: int, memory: Strategy) -> Rewritten:
    """`graph` under a strategy. Its outputs after so many `results` are modules' state."""
    floats = [i for i, v in enumerate(graph.outputs[:results]) if is_inexact(v.aval)]
    losses = [i for i in floats if not graph.outputs[i].shape][:1]
    plain = Rewritten(
        jax.jit(lambda *arrays: graph(*arrays)),
        graph,
        losses or floats,
        [Piece(list(graph.ops), 0, sum(work_of(graph).values()))],
        [],
    )

    def under(settings: Settings) -> Rewritten:
        # Only a loss's backward follows at once, so only a loss keeps its last piece.
        rewriter = Rewriter(settings)
        spare = settings.spare if losses or settings.spare else None
        new, pieces = rewriter.rewrite(graph, spare)
        run = jax.jit(lambda *arrays: new(*arrays))
        return plain._replace(run=run, pieces=pieces, notes=rewriter.notes)

    if isinstance(memory, Store):
        return plain.noting("Left all as it is: the strategy is `Store()`")
    own: Any = memory
    options = {
        f.name: getattr(own, f.name)
        for f in fields(Checkpoint)
        if f.init and f.name != "slots"
    }
    slots = memory.slots if isinstance(memory, Checkpoint) else None
    usual = under(Settings(Checkpoint(slots, **options)))
    if not isinstance(memory, Budget):
        return usual
    if _private.under_named_axes():
        return usual.noting("Left the budget unchecked: it is under a named axis")
    try:
        peak = usual.peak()
    except (ValueError, TypeError, NotImplementedError):
        return usual.noting(
            "Left the budget unchecked: some floating input has no gradient"
        )

    def faster() -> Iterator[Rewritten]:
        spare = memory.nbytes - peak
        yield plain
        for _ in range(_MOST_TRIES):
            longest = Budget(peak + spare, **options)
            yield under(Settings(Checkpoint(**options), longest, spare))
            spare //= 2
        yield usual

    def leaner() -> Iterator[Rewritten]:
        for shrink, slots in _LEANER:
            yield under(Settings(Checkpoint(slots, **options), shrink=shrink))

    least = peak
    for option in faster() if peak <= memory.nbytes else leaner():
        least = min(least, size := peak if option is usual else option.peak())
        if size <= memory.nbytes:
            sizes = format_size(size), format_size(memory.nbytes)
            return option.noting(
                "Its gradient compiles to {} of the budget's {}".format(*sizes)
            )
    raise too_small(memory.nbytes, least)
