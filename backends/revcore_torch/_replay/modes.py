"""The runner that undoes steps."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Tree
from revcore._chunked import Chunked, has_chunked_branch, sliced_call
from revcore._numerics.grid import Accumulator, read
from revcore._program.coupling import BoundCoupling
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundStep, Update
from revcore._strategies.keeping import Keeping

from .. import _private
from .._budget.meter import planes_of
from .._spill import Spill
from .checkpoint import SavedState, detached, read_only, writable
from .frame import Frame
from .guard import PendingChecks
from .inputs import as_it_looked
from .options import CallOptions
from .slices import Slice, slices_of
from .span import SpanRunner

# Decoding an input twice is worth its time only where the input takes some memory.
_DEFERRED = 2**14
_MAY_BE_CHUNKED = Chunked, partial


class Inverted(SpanRunner):
    """Keeps its last state, and undoes its steps one by one.

    A cursor holds the input of step `position`. The kept state and the cursor are
    never both absent, and either leads to any step. With a `Keeping`, the first steps keep
    their residuals while those fit, and need no undoing.
    """

    _slots: int | None = None

    def __init__(self, options: CallOptions, keeping: Keeping | None = None) -> None:
        super().__init__(options, keeping)
        self._kept: SavedState | None = None
        self._cursor: Any = None
        self._position = 0
        self._borrows = False  # Whether the cursor has planes of the kept state.
        self._recalled: dict[int, Tree] = {}  # The side outputs that inverses take.
        self._spills: dict[int, dict[int, Spill]] = {}  # By step, and then by stream.

    def apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
        index, sums = len(self._frames), {}
        for i, stream in enumerate(state):
            if type(stream) is Accumulator:
                sums[i], stream.spills = stream, []
        result = self._apply(step, state)
        for i, stream in sums.items():
            if stream.spills:
                self._spills.setdefault(index, {})[i] = stream.spills[0]
            stream.spills = None
        if step.kind is not Kind.ADDS or not sums:
            self._vouch(index, step, state, result[0].state)
        return result

    def _vouch(
        self, index: int, step: BoundStep, before: Streams, after: Streams
    ) -> None:
        """Prepare to tell whether the inverse of a step that is no exact sum holds."""

    def _apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
        is_module = hasattr(type(holder := step.holder), "_sliced")
        if (is_module or isinstance(holder, _MAY_BE_CHUNKED)) and has_chunked_branch(
            step
        ):
            inputs = [read(state[i]) for i in step.inputs(state)]
            if (call := sliced_call(step, state, inputs)) is not None:
                apply, slices = super().apply, slices_of(step, call, state)
                value = (torch.cat([apply(*pair)[1][0] for pair in slices], call.axis),)
                return step.update(state, value), value, None
        update, value, aux = SpanRunner.apply(self, step, state)
        if step.recalls_aux:
            self._recalled[len(self._frames) - 1] = tuple(
                x.detach().clone() for x in aux
            )
        return update, value, aux

    def finish(self, state: Streams) -> None:
        super().finish(state)
        self._kept = self._keep(state)

    def _keep(self, state: Streams) -> SavedState:
        if self.keeping is not None and not self.is_offloaded:
            self.keeping.note(planes_of(state))
        return self.options.keep(state)

    def _may_retain(self, index: int) -> bool:
        return len(self.retained) == index

    def drop_residuals(self) -> None:
        self._frames[self.retained.pop()].empty()

    def spans(self) -> list[Span]:
        stored, count = len(self.retained), len(self._frames)
        spans = [Span("keep", 0, stored), Span("invert", stored, count, self._slots)]
        return [span for span in spans if span.start < span.stop]

    def release(self) -> None:
        with self._lock:
            super().release()
            if self._kept is not None:
                self._cursor = None

    def _fill(self, pending: PendingChecks, index: int) -> None:
        if self.keeping is not None:
            while self.retained and self.retained[-1] >= index:
                self.drop_residuals()
            own = self.sizes[index]  # Its state is the kept one, which is counted.
            need = own.work - own.state * (self._kept is not None)
            self.keeping.make_room(lambda: need)
        if self._kept is not None:
            if self._cursor is None or self._position < index:
                self._cursor, self._position = self._kept.load(), len(self._frames)
                self._borrows = True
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
            frame = self._frames[self._position - 1]
            if self._borrows and frame.step.kind is Kind.ADDS:
                self._own(frame.step)
            self._cursor = self._undo(pending, frame)
            self._position -= 1
        if self._position == 0 and self._kept is not None:
            self._cursor = None

    def _own(self, step: BoundStep) -> None:
        """Copy the kept planes that `step` writes, before its activations are there too."""
        for i in (step.whole if type(step) is Slice else step).targets(self._cursor):
            self._cursor = self._cursor.put([i], [writable(self._cursor[i])])
        self._borrows = not all(getattr(x, "owned", True) for x in self._cursor)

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
            value = self._replay_slice(pending, frame, step)
            before = step.shift(after, value, undo=True)
            return (
                self._restored(frame, before) if frame.index in self._spills else before
            )
        reads = step.inputs(after)
        if step.kind is Kind.ADDS:  # That saves nothing, and runs no user's code.
            sides, value, saved = frame.refill(self._evaluate, frame, reads, inputs)
            update = step.revert(after, value, frame.pattern.like, self._project)
            before = update.state
            if frame.index in self._spills:
                self._restored(frame, before)
            if sides.aux is not None:
                update = update._replace(aux=sides.aux)
        else:
            before, update, value, saved = self._undo_in_floating_point(frame, reads)
            self._compare(frame, before, after, update.state)
        self._filled.append(frame)
        self._check(pending, frame, value, update, saved)
        for i, view in zip(reads, inputs, strict=False):
            if view.numel() > _DEFERRED and isinstance(after[i], Accumulator):
                frame.defer(i, view, after[i])
        return before

    def _compare(self, frame: Frame, *states: Streams) -> None:
        """A step's rebuilt input, its output, and its output for that input."""

    def count_kinks(self, outputs: Tree, start: int) -> None:
        """A step of a span that `drifts` has built a graph, from node `start` on."""

    def _restored(self, frame: Frame, before: Streams) -> Streams:
        """`before`, which a subtraction has just made, with what the step spilled."""
        for i, spill in self._spills.get(frame.index, {}).items():
            if spill.values:
                spill.restore(before[i].planes)
        return before

    def _evaluate(
        self, frame: Frame, reads: Sequence[int], inputs: list[Tensor]
    ) -> tuple[Update, Tree]:
        """The side output and value of the branch at the cursor. This fills `inputs`."""
        after, anchor, like = self._cursor, self.options.anchor, frame.pattern.like
        for i in reads:
            inputs.append(as_it_looked(after[i], like[i], anchor))
        start = (
            self.drifts and frame.step.kind is Kind.ADDS and _private.next_node_number()
        )
        value, aux = frame.step.evaluate(after.structure, inputs)
        if start is not False:
            self.count_kinks((value, aux), start)
        return Update(after, None, (), aux), value

    def _undo_in_floating_point(
        self, frame: Frame, reads: Sequence[int]
    ) -> tuple[Streams, Update, Tree, list[Tensor]]:
        """Revert a step, and run it again for what its update saves."""
        step, like, before = frame.step, frame.pattern.like, list[Streams]()

        def revert(value: Tree) -> None:
            with torch.no_grad():
                before.append(detached(step.revert(self._cursor, value, like).state))

        def update_again() -> tuple[Update, Tree]:
            start = _private.next_node_number()
            sides, value = self._evaluate(frame, reads, [])
            if not before:
                revert(value)
            given = frame.as_it_looked(
                before[0], step.targets(like), self.options.anchor
            )
            update = step.update(given, value)
            update = update if sides.aux is None else update._replace(aux=sides.aux)
            self.count_kinks((value, tuple(update.state), update.aux), start)
            return update, value

        # An inverse may draw the forward's random numbers, so it has its own replay.
        if not isinstance(step, BoundCoupling):
            frame.replay(revert, self._recalled.get(frame.index))
        update, value, saved = frame.refill(update_again)
        return before[0], update, value, saved
