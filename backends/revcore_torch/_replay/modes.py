"""The kinds of runner, which differ in where a step's input comes from."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast, final

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Tree
from revcore._chunked import Chunked, has_chunked_branch, sliced_call
from revcore._numerics.grid import Accumulator, is_exact, read
from revcore._numerics.guard import how_rebuilt
from revcore._program.coupling import BoundCoupling
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundStep, Update
from revcore._strategies.binomial import Snapshots

from .. import _private
from .checkpoint import SavedState, detached, read_only
from .frame import Frame
from .guard import PendingChecks
from .inputs import as_it_looked
from .options import CallOptions
from .slices import Slice, slices_of
from .span import SpanRunner

# Decoding an input twice is worth its time only where the input takes some memory.
_DEFERRED = 2**14
_MAY_BE_CHUNKED = Chunked, partial


def new_runner(options: CallOptions, span: Span, state: Streams) -> SpanRunner:
    """What will run `span` from `state`."""
    if span.mode == "invert":
        return Inverted(options)
    if span.slots is None:
        return Recomputed(options, state)
    return Binomial(options, state, span.slots)


@final
class Inverted(SpanRunner):
    """Keeps its last state, and undoes its steps one by one.

    A cursor holds the input of step `position`. The kept state and the cursor are
    never both absent, and either leads to any step.
    """

    def __init__(self, options: CallOptions) -> None:
        super().__init__(options)
        self._kept: SavedState | None = None
        self._cursor: Any = None
        self._position = 0

    def begin(self, state: Streams) -> None:
        self._guard.rebuilt = how_rebuilt(state)
        # After an inverse that rounds, a mask may differ where nothing depends on it.
        self.samples_constants = is_exact(state)

    def apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
        if isinstance(step.holder, _MAY_BE_CHUNKED) and has_chunked_branch(step):
            inputs = [read(state[i]) for i in step.inputs(state)]
            if (call := sliced_call(step, state, inputs)) is not None:
                apply, slices = super().apply, slices_of(step, call, state)
                value = (torch.cat([apply(*pair)[1][0] for pair in slices], call.axis),)
                return step.update(state, value), value, None
        return SpanRunner.apply(self, step, state)

    def finish(self, state: Streams) -> None:
        super().finish(state)
        self._kept = self.options.keep(state)

    def release(self) -> None:
        with self._lock:
            super().release()
            if self._kept is not None:
                self._cursor = None

    def _fill(self, pending: PendingChecks, index: int) -> None:
        if self._kept is not None:
            if self._cursor is None or self._position < index:
                self._cursor, self._position = self._kept.load(), len(self._frames)
            if not _private.graph_is_retained():
                self._kept = None
        if self._position <= index:
            self._empty()
        while self._position < index:
            self._cursor = self._again(pending, self._frames[self._position])
            self._empty()
            self._position += 1
        if self._position == index:
            self._again(pending, self._frames[index])
        while self._position > index:
            self._empty()
            self._cursor = self._undo(pending, self._frames[self._position - 1])
            self._position -= 1
        if self._position == 0 and self._kept is not None:
            self._cursor = None

    def _again(self, pending: PendingChecks, frame: Frame) -> Streams:
        """Replay the step at the cursor, which stays as it is, and return its output."""
        step, state = frame.step, read_only(self._cursor)
        if isinstance(step, Slice):
            return step.shift(
                state, self._replay_slice(pending, frame, step), undo=False
            )
        update, _, _ = self._replay(pending, frame, state)
        self._filled.append(frame)
        return detached(update.state)

    def _replay_slice(
        self, pending: PendingChecks, frame: Frame, step: Slice
    ) -> Tensor:
        _, (value,), _ = self._replay(pending, frame, step.taken_from(self._cursor))
        self._filled.append(frame)
        return cast(Tensor, value.detach())

    def _undo(self, pending: PendingChecks, frame: Frame) -> Streams:
        """Replay the step before the cursor, and return its input."""
        step, after, inputs = frame.step, self._cursor, list[Tensor]()
        if type(step) is Slice:
            return step.shift(
                after, self._replay_slice(pending, frame, step), undo=True
            )
        reads = step.inputs(after)
        if step.kind is Kind.ADDS:  # That saves nothing, and runs no user's code.
            value, saved = frame.refill(self._evaluate, frame, reads, inputs)
            reverted = step.revert(after, value, frame.like, self._project)
        else:
            (value, reverted), saved = self._undo_in_floating_point(frame, reads)
        self._filled.append(frame)
        self._check(pending, frame, reverted.state, value, reverted, saved)
        for i, view in zip(reads, inputs, strict=False):
            if view.numel() > _DEFERRED and isinstance(after[i], Accumulator):
                frame.defer(i, view, after[i])
        return reverted.state

    def _evaluate(
        self, frame: Frame, reads: Sequence[int], inputs: list[Tensor]
    ) -> Tree:
        """The value of the branch before the cursor. This fills `inputs`."""
        after, anchor = self._cursor, self.options.anchor
        for i in reads:
            inputs.append(as_it_looked(after[i], frame.like[i], anchor))
        return frame.step.evaluate(after.structure, inputs)[0]

    def _undo_in_floating_point(
        self, frame: Frame, reads: Sequence[int]
    ) -> tuple[tuple[Tree, Update], list[Tensor]]:
        """Revert a step, and run it again for what its update saves."""
        step, like = frame.step, frame.like

        def revert(value: Tree) -> Update:
            with torch.no_grad():
                return Update(detached(step.revert(self._cursor, value, like).state))

        def update_again(reverted: Update | None) -> tuple[Tree, Update]:
            value = self._evaluate(frame, reads, [])
            reverted = reverted or revert(value)
            step.update(
                frame.as_it_looked(
                    reverted.state, step.targets(like), self.options.anchor
                ),
                value,
            )
            return value, reverted

        # An inverse may draw the forward's random numbers, so it has its own replay.
        first = None if isinstance(step, BoundCoupling) else frame.replay(revert, None)
        return frame.refill(update_again, first)


@final
class Recomputed(SpanRunner):
    """Keeps its first state, and replays its steps from there."""

    def __init__(self, options: CallOptions, state: Streams) -> None:
        super().__init__(options)
        self._kept = options.keep(state)

    def _fill(self, pending: PendingChecks, index: int) -> None:
        self._empty()
        state = self._kept.load()
        for frame in self._frames[: index + 1]:
            state = self._redo(pending, frame, state, fill=True)


@final
class Binomial(SpanRunner):
    """Keeps a few states, and replays one step at a time."""

    def __init__(self, options: CallOptions, state: Streams, slots: int) -> None:
        super().__init__(options)
        self._kept, self._slots = options.keep(state), slots
        self._snapshots: Snapshots[SavedState] | None = None

    def release(self) -> None:
        with self._lock:
            super().release()
            self._snapshots = None

    def _fill(self, pending: PendingChecks, index: int) -> None:
        self._empty()

        def advance(index: int, state: Streams) -> Streams:
            return self._redo(pending, self._frames[index], state, fill=False)

        if self._snapshots is None:
            self._snapshots = Snapshots(len(self._frames), self._slots, self._kept)
        state = self._snapshots.reach(
            index, advance, self.options.keep, SavedState.load
        )
        self._redo(pending, self._frames[index], state, fill=True)
