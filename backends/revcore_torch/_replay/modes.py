"""The kinds of span, which differ in where a step's input comes from."""

from typing import final

import torch
from torch import Tensor

from revcore._base.types import State, Tree
from revcore._chunked import has_chunked_branch, sliced_call
from revcore._numerics.grid import read
from revcore._numerics.guard import how_rebuilt
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundCoupling, BoundStep, Update
from revcore._strategies.binomial import Snapshots

from .. import _private
from .checkpoint import SavedState, detached, read_only
from .frame import Frame
from .guard import PendingChecks
from .slices import Slice, slices_of
from .span import CallOptions, SpanRunner


def new_runner(options: CallOptions, span: Span, state: State) -> SpanRunner:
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
        self._cursor: State = None
        self._position = 0

    def apply(self, step: BoundStep, state: State) -> tuple[Update, Tree, Tree]:
        self.rebuilt = how_rebuilt(state)
        call = None
        if has_chunked_branch(step):
            inputs = [read(state[i]) for i in step.inputs(state)]
            call = sliced_call(step, inputs, state[step.step.update].shape)
        if call is None:
            return super().apply(step, state)
        assert isinstance(step, BoundCoupling)
        apply = super().apply
        value = call.join([apply(*pair)[1] for pair in slices_of(step, call, state)])
        return step.update(state, value), value, None

    def adopt(self, frame: Frame, value: Tree, before: State, after: State) -> None:
        if not isinstance(frame.step, Slice):
            self.rebuilt = how_rebuilt(before)
        super().adopt(frame, value, before, after)

    def finish(self, state: State) -> None:
        super().finish(state)
        self._kept = self._options.keep(state)

    def release(self) -> None:
        with self._lock:
            super().release()
            if self._kept is not None:
                self._cursor = None

    def _fill(self, index: int, pending: PendingChecks) -> None:
        self._empty()
        if self._kept is not None and (self._cursor is None or self._position < index):
            self._cursor, self._position = self._kept.load(), len(self._frames)
        if not _private.graph_is_retained():
            self._kept = None
        while self._position < index:
            self._cursor = self._again(
                self._frames[self._position], pending, move_on=True
            )
            self._position += 1
        if self._position == index:
            self._again(self._frames[index], pending, move_on=False)
        while self._position > index:
            self._empty()
            self._cursor = self._undo(self._frames[self._position - 1], pending)
            self._position -= 1
        if self._position == 0 and self._kept is not None:
            self._cursor = None

    def _again(self, frame: Frame, pending: PendingChecks, *, move_on: bool) -> State:
        """Replay the step at the cursor: for its output, or else to fill its residuals."""
        step = frame.step
        if not isinstance(step, Slice):
            after = self._replay(frame, read_only(self._cursor), pending)[1]
            self._filled.append(frame)
            return after
        value = self._replay_slice(frame, step, pending)
        if not move_on:
            return None
        self._empty()
        return step.shift(self._cursor, value, undo=False)

    def _replay_slice(
        self, frame: Frame, step: Slice, pending: PendingChecks
    ) -> Tensor:
        value: Tensor = self._replay(frame, step.taken_from(self._cursor), pending)[0]
        self._filled.append(frame)
        return value.detach()

    def _undo(self, frame: Frame, pending: PendingChecks) -> State:
        """Replay the step before the cursor, and return its input."""
        step, after = frame.step, self._cursor
        if isinstance(step, Slice):
            return step.shift(
                after, self._replay_slice(frame, step, pending), undo=True
            )
        value = before = None
        inputs: dict[int, Tensor] = {}
        if not isinstance(step, BoundCoupling):
            with frame.restored(), torch.no_grad():
                before = detached(step.revert(after, None, frame.like))
        with frame.refilling():
            if before is None:
                inputs = {i: frame.leaf(i, read(after[i])) for i in step.inputs(after)}
                value, _ = step.evaluate(*(inputs[i] for i in step.inputs(after)))
                with torch.no_grad():
                    before = detached(step.revert(after, value, frame.like))
            if step.kind is not Kind.ADDS:
                step.update(frame.leaves(before, step.targets(before)), value)
        self._filled.append(frame)
        self._check_replay(frame, pending, value, before, after)
        frame.drop_sample()
        if self.rebuilt == "exactly":
            for i, view in inputs.items():
                frame.defer(i, view, after[i])
        return before


@final
class Recomputed(SpanRunner):
    """Keeps its first state, and replays its steps from there."""

    def __init__(self, options: CallOptions, state: State) -> None:
        super().__init__(options)
        self._kept = options.keep(state)

    def _fill(self, index: int, pending: PendingChecks) -> None:
        self._empty()
        self._redo(self._frames[: index + 1], self._kept.load(), pending, fill=True)


@final
class Binomial(SpanRunner):
    """Keeps a few states, and replays one step at a time."""

    def __init__(self, options: CallOptions, state: State, slots: int) -> None:
        super().__init__(options)
        self._kept, self._slots = options.keep(state), slots

        self._snapshots: Snapshots[SavedState] | None = None

    def release(self) -> None:
        with self._lock:
            super().release()
            self._snapshots = None

    def _fill(self, index: int, pending: PendingChecks) -> None:
        self._empty()

        def advance(index: int, state: State) -> State:
            return self._redo([self._frames[index]], state, pending, fill=False)

        if self._snapshots is None:
            self._snapshots = Snapshots(len(self._frames), self._slots, self._kept)
        state = self._snapshots.reach(
            index, advance, self._options.keep, SavedState.load
        )
        self._redo([self._frames[index]], state, pending, fill=True)
