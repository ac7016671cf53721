"""A coupling whose branch is `chunked`, undone one slice at a time.

Each slice has a frame of its own. Its replay gives that slice of the value, which is
taken off that slice of the stream, so the backward never holds the whole value.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

from torch import Tensor

from revcore._base.state import Spec, Streams, flat_tuple
from revcore._base.types import Function, Tree
from revcore._chunked import checked_slice
from revcore._numerics.grid import Accumulator
from revcore._program.coupling import BoundCoupling
from revcore._program.slices import Piece, SlicedCall
from revcore._program.spans import Kind
from revcore._program.steps import BoundStep, Update

from .._update import decode
from .checkpoint import writable


@final
@dataclass(frozen=True)
class Slice(BoundStep):
    """Evaluates one slice. Its state is that slice of the streams that are read.

    Attributes:
        whole: The coupling.
        like: Its target before it.
        bound: This slice of the arrays that the branch has bound.
    """

    whole: BoundCoupling
    like: Spec
    piece: Piece
    bound: Sequence[Tensor]
    index: int
    axis: int
    start: int
    length: int

    kind = Kind.ADDS

    def __post_init__(self) -> None:
        self._decide(holder=(self.piece.fn, self.piece.args, self.piece.kwargs))

    def inputs(self, state: Streams) -> tuple[int, ...]:
        return tuple(range(len(state)))

    def targets(self, state: Streams) -> tuple[int, ...]:
        return ()

    def apply(
        self,
        state: Streams,
        sketch: Function | None = None,
        call: Function = operator.call,
    ) -> tuple[Update, Tree, Tree]:
        value = call(self.piece, self.index, [*self.bound, *state])
        term = checked_slice(self.whole, value, self.like.shape, self.axis, self.length)
        return (
            Update(state, sketches=[sketch(term.detach())] if sketch else ()),
            (term,),
            None,
        )

    def update(
        self, state: Streams, value: Tree, sketch: Function | None = None
    ) -> Update:
        raise AssertionError("The coupling adds all its slices at once")

    def taken_from(self, state: Streams) -> Streams:
        """Its state, from the coupling's."""
        cuts = map(self._cut, map(state.__getitem__, self.whole.inputs(state)))
        parts = [x if isinstance(x, Tensor) else decode(x) for x in cuts]
        return Streams.of(parts, flat_tuple(len(parts)))

    def shift(self, state: Streams, value: Tensor, *, undo: bool) -> Streams:
        """The coupling's state, which may be written, with this slice added or removed."""
        (i,) = targets = self.whole.targets(state)
        stream = writable(state[i])
        if isinstance(stream, Tensor):
            stream = stream.clone()  # Earlier replays have saved views of it.
        part = state.put(targets, [old := self._cut(stream)])
        update = (
            self.whole.revert(part, (value,), part)
            if undo
            else self.whole.update(part, (value,))
        )
        new = update.state[i]
        for into, x in zip(
            getattr(old, "planes", [old]), getattr(new, "planes", [new]), strict=True
        ):
            if x is not into:
                into.copy_(x)
        if not isinstance(stream, Tensor):
            stream = stream.holding(
                stream.planes, self.like.dtype if undo else new.dtype
            )
        elif undo and self.index == 0:
            stream = stream.to(self.like.dtype)
        return state.put(targets, [stream])

    def _cut(self, stream: Accumulator | Tensor) -> Any:
        where = self.axis, self.start, self.length
        if isinstance(stream, Tensor):
            return stream.narrow(*where)
        planes = map(operator.methodcaller("narrow", *where), stream.planes)
        return stream.holding(tuple(planes), stream.dtype)


def slices_of(
    step: BoundCoupling, call: SlicedCall, state: Streams
) -> list[tuple[Slice, Streams]]:
    """A step for each slice, and its state."""
    (i,), count, start, slices = step.targets(state), len(step.inputs(state)), 0, []
    like = Spec(tuple(state[i].shape), state[i].dtype)
    columns = zip(*(x.split(call.sizes, call.axis) for x in call.arrays), strict=True)
    for index, (size, own) in enumerate(zip(call.sizes, columns, strict=True)):
        parts = step, like, call.piece, own[:-count], index, call.axis, start, size
        slices.append(
            (
                Slice(step.label, step.backend, *parts),
                Streams.of(own[-count:], flat_tuple(count)),
            )
        )
        start += size
    return slices
