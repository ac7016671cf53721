"""A coupling whose branch is `chunked`, undone one slice at a time.

Each slice has a frame of its own. Its replay gives that slice of the value, which is
taken off that slice of the stream, so the backward never holds the whole value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import final

from torch import Tensor

from revcore._base.state import Spec, put
from revcore._base.types import State, Tree
from revcore._numerics.grid import Accumulator, read
from revcore._program.slices import Piece, SlicedCall
from revcore._program.spans import Kind
from revcore._program.steps import BoundCoupling, BoundStep, Update

from .._arrays import is_read_only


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

    def inputs(self, state: State) -> tuple[int, ...]:
        return tuple(range(len(state)))

    def targets(self, state: State) -> tuple[int, ...]:
        return ()

    def evaluate(self, *inputs: Tensor) -> tuple[Tree, Tree]:
        value = self.piece(self.index, [*self.bound, *inputs])
        self.whole.check_slice(value, self.like.shape, self.axis, self.length)
        return value, None

    def update(self, state: State, value: Tree) -> Update:
        return Update(state)

    def taken_from(self, state: State) -> tuple[Tensor, ...]:
        """Its state, from the coupling's."""
        return tuple(read(self._cut(state[i])) for i in self.whole.inputs(state))

    def shift(self, state: State, value: Tensor, *, undo: bool) -> State:
        """The coupling's state, which may be written, with this slice added or removed."""
        target = self.whole.step.update
        stream = state[target]
        # The target is pinned whenever a kept state shares it.
        if isinstance(stream, Accumulator):
            stream = replace(
                stream,
                planes=tuple(
                    p.clone() if is_read_only(p) else p for p in stream.planes
                ),
            )
        else:
            stream = stream.clone()  # Earlier replays have saved views of it.
        part = put(state, target, old := self._cut(stream))
        if undo:
            new = self.whole.revert(
                part, value, put(state, target, Spec(tuple(old.shape), stream.dtype))
            )[target]
        else:
            new = self.whole.update(part, value).state[target]
        for into, x in zip(
            getattr(old, "planes", [old]), getattr(new, "planes", [new]), strict=True
        ):
            into.copy_(x)
        if isinstance(stream, Accumulator):
            stream = replace(stream, dtype=self.like.dtype if undo else new.dtype)
        elif undo and self.index == 0:
            stream = stream.to(self.like.dtype)
        return put(state, target, stream)

    def _cut(self, stream: Accumulator | Tensor) -> Accumulator | Tensor:
        where = self.axis, self.start, self.length
        if isinstance(stream, Accumulator):
            return replace(
                stream, planes=tuple(p.narrow(*where) for p in stream.planes)
            )
        return stream.narrow(*where)


def slices_of(
    step: BoundCoupling, call: SlicedCall, state: State
) -> list[tuple[Slice, tuple[Tensor, ...]]]:
    """A step for each slice, and its state."""
    target, count, start, slices = (
        state[step.step.update],
        len(step.inputs(state)),
        0,
        [],
    )
    like = Spec(tuple(target.shape), target.dtype)
    columns = zip(*(x.split(call.sizes, call.axis) for x in call.arrays), strict=True)
    for index, (size, own) in enumerate(zip(call.sizes, columns, strict=True)):
        parts = step, like, call.piece, own[:-count], index, call.axis, start, size
        slices.append((Slice(step.label, step.backend, *parts), own[-count:]))
        start += size
    return slices
