"""A `Rearrange`, bound: it moves an accumulator by moving each of its planes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, final

from .._base.state import Streams, streams_of
from .._base.types import Array, Function, Tree
from .._numerics.checks import arithmetic_in, refuse_arithmetic
from .._numerics.grid import Accumulator, read
from .._steps.steps import Rearrange
from .spans import Kind
from .steps import BoundStep, Update


@final
@dataclass(frozen=True)
class BoundRearrange(BoundStep):
    """A `Rearrange`."""

    step: Rearrange
    kind = Kind.MOVES

    def __post_init__(self) -> None:
        self._decide(holder=self.step)

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        do = self.step.inverse if self.backwards else self.step.forward
        views = state.map(read)
        moved = self._returned(do(views.tree()), state.structure)
        if self._elements(moved) != self._elements(state):
            refuse_arithmetic(self.label)
        new = self._with_planes(do, state, moved)
        checks = tuple(
            arithmetic_in(self.label, stream, x)
            for stream, x in zip(new, moved, strict=True)
            if isinstance(stream, Accumulator)
        )
        return Update(new, None, checks)

    def revert(
        self, state: Streams, value: Tree, like: Streams, sketch: Function | None = None
    ) -> Update:
        undo = self.step.forward if self.backwards else self.step.inverse
        views = state.map(read)
        moved = self._rebuilt(undo(views.tree()), like)
        return Update(self._with_planes(undo, state, moved))

    def _elements(self, state: Streams) -> list[int]:
        """How many have no derivative, and how many have one."""
        counts = [0, 0]
        for stream in state:
            counts[int(self.backend.is_inexact(stream))] += math.prod(stream.shape)
        return counts

    def _with_planes(self, move: Function, state: Streams, moved: Streams) -> Streams:
        """`moved` as accumulators, if `state` has any, by moving each plane in turn."""
        sums = [stream for stream in state if isinstance(stream, Accumulator)]
        if not sums:
            return moved
        backend, first = self.backend, sums[0]
        indices = [i for i, x in enumerate(moved) if backend.is_inexact(x)]
        depth = first.grid.depth

        def plane(k: int, stream: Any) -> Array:
            if not isinstance(stream, Accumulator):
                return stream
            planes = stream.planes  # A real stream has no imaginary ones.
            if k < len(planes):
                return planes[k]
            return backend.xp.zeros_like(planes[k - depth])

        layers = []
        for k in range(max(len(stream.planes) for stream in sums)):
            result = streams_of(backend, move(state.map(partial(plane, k)).tree()))
            layers.append(layer := result.arranged_as(moved.structure) or result)
            if any(layer[i].dtype != first.planes[k % depth].dtype for i in indices):
                refuse_arithmetic(self.label)

        def accumulator(i: int) -> Accumulator:
            x = moved[i]
            own = layers if backend.number(x) == "complex" else layers[:depth]
            terms = [] if first.view is None else [x]
            new = first.holding(tuple(layer[i] for layer in own), x.dtype, *terms)
            new.owned = all(s.owned for s in sums)
            return new

        return moved.put(indices, map(accumulator, indices))
