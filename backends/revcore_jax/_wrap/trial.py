"""One call of a wrapped function, for `check` and `plan`."""

import itertools
from typing import Any, final

import jax

from revcore._base.backend import Backend
from revcore._base.errors import Label
from revcore._base.types import Function
from revcore._engine import Measurement, TrialStep
from revcore._numerics.guard import Guard, coarsest
from revcore._program.spans import Strategy

from .. import _arrays, _private
from .._trace.graph import flatten
from .capture import Capture
from .pieces import Piece
from .programs import rewritten


@final
class Trial:
    """A `revcore._engine.WrappedModel`."""

    backend: Backend = _arrays

    def __init__(self, fn: Function, inputs: Any, memory: Strategy) -> None:
        self.memory = memory
        self._call = Capture(fn, inputs if type(inputs) is tuple else (inputs,), {})
        self._call.discard()
        self._graph = flatten(self._call.jaxpr, [])

    def measure_gradients(self, memory: Strategy, guard: Guard) -> Measurement:
        program = rewritten(self._graph, self._call.results, memory)
        compiled = jax.jit(program.gradients).lower(self._call.inputs).compile()
        gradients, outputs = compiled(self._call.inputs)
        sizes: Any = compiled.memory_analysis()
        values = (
            value.aval for value in self._graph.makers if hasattr(value.aval, "dtype")
        )
        eps = coarsest(_arrays, values)
        return Measurement(gradients, sizes.temp_size_in_bytes, outputs, eps)

    def try_step(self) -> TrialStep:
        """The peak is the compiler's. The way there is an estimate, to that scale."""
        program = rewritten(self._graph, self._call.results, self.memory)
        pieces = [piece for piece in program.pieces if piece.ops]
        total = sum(piece.cost for piece in pieces) or 1.0
        held = [piece.kept if piece.is_recomputed else piece.work for piece in pieces]
        below = [0, *itertools.accumulate(held)]
        times = [piece.cost for piece in pieces]
        times += (2 * piece.cost + piece.extra for piece in reversed(pieces))
        tops = [size + piece.work for size, piece in zip(below, pieces, strict=False)]
        sizes = [*below, *reversed(tops)]
        peak, top = program.peak(), max(*sizes, 1)
        curve = zip(itertools.accumulate(times, initial=0.0), sizes, strict=True)
        return TrialStep(
            [
                (
                    Label((i,), _private.source_of(piece.ops[-1].equation)),
                    _treatment(piece),
                    size,
                )
                for i, (piece, size) in enumerate(zip(pieces, held, strict=True))
            ],
            sum(piece.extra for piece in pieces) / total,
            [(time / total, peak * size // top) for time, size in curve],
        )


def _treatment(piece: Piece) -> str:
    if piece.is_recomputed:
        return "recomputed from its input"
    return "stored, less its tiles and loops" if piece.extra else "stored"
