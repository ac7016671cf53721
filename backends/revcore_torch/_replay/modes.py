"""The runners that invert."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast, final

import numpy as np
import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._chunked import Chunked, has_chunked_branch, sliced_call
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import how_rebuilt
from revcore._program.coupling import BoundCoupling
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundStep, Update
from revcore._strategies.binomial import Snapshots
from revcore._strategies.keeping import Keeping
from revcore._strategies.repair import Streak, quantities

from .. import _arrays, _private
from .._arrays import can_read
from .._budget.meter import planes_of
from .checkpoint import SavedState, detached, read_only, writable
from .frame import Frame
from .guard import PendingChecks
from .inputs import as_it_looked
from .options import CallOptions
from .sketches import Comparison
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

    def begin(self, state: Streams) -> None:
        self.rebuilt = self._guard.rebuilt = how_rebuilt(state)
        if self._sketch is not None:
            self._holes_before = self._sketch_of(state).holes.sum()

    def apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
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
        if self._sketch is not None and self._guard.rebuilt == "by inversion":
            self.options.losses.append(self._guard.ends()[0].lossy)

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
            return step.shift(
                after, self._replay_slice(pending, frame, step), undo=True
            )
        reads = step.inputs(after)
        if step.kind is Kind.ADDS:  # That saves nothing, and runs no user's code.
            sides, value, saved = frame.refill(self._evaluate, frame, reads, inputs)
            update = step.revert(after, value, frame.pattern.like, self._project)
            before = update.state
            if sides.aux is not None:
                update = update._replace(aux=sides.aux)
        else:
            before, update, value, saved = self._undo_in_floating_point(frame, reads)
        self._filled.append(frame)
        self._check(pending, frame, before, value, update, saved)
        for i, view in zip(reads, inputs, strict=False):
            if view.numel() > _DEFERRED and isinstance(after[i], Accumulator):
                frame.defer(i, view, after[i])
        return before

    def _evaluate(
        self, frame: Frame, reads: Sequence[int], inputs: list[Tensor]
    ) -> tuple[Update, Tree]:
        """The side output and value of the branch at the cursor. This fills `inputs`."""
        after, anchor, like = self._cursor, self.options.anchor, frame.pattern.like
        for i in reads:
            inputs.append(as_it_looked(after[i], like[i], anchor))
        value, aux = frame.step.evaluate(after.structure, inputs)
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
            sides, value = self._evaluate(frame, reads, [])
            if not before:
                revert(value)
            given = frame.as_it_looked(
                before[0], step.targets(like), self.options.anchor
            )
            update = step.update(given, value)
            return update if sides.aux is None else update._replace(
                aux=sides.aux
            ), value

        # An inverse may draw the forward's random numbers, so it has its own replay.
        if not isinstance(step, BoundCoupling):
            frame.replay(revert, self._recalled.get(frame.index))
        update, value, saved = frame.refill(update_again)
        return before[0], update, value, saved


@final
class Repaired(Inverted):
    """Also keeps its first state, and recomputes each step whose inverse has drifted."""

    drifts = True

    def __init__(
        self, options: CallOptions, keeping: Keeping | None, slots: int | None
    ) -> None:
        """With no `slots`, it has as many as its `keeping` has room for."""
        super().__init__(options, keeping)
        self._slots, self._streak = slots, Streak()
        self._snapshots: Snapshots[SavedState] | None = None
        self._trial: list[Comparison] | None = None

    def begin(self, state: Streams) -> None:
        self.rebuilt, self._first = how_rebuilt(state), self._keep(state)

    def release(self) -> None:
        with self._lock:
            super().release()
            self._snapshots, self._streak = None, Streak()

    def _undo(self, pending: PendingChecks, frame: Frame) -> Streams:
        length = len(self._frames)
        self._slots = self._slots or self._room()
        self._snapshots = self._snapshots or Snapshots(length, self._slots, self._first)
        is_kept = self._snapshots.holds(frame.index)
        if not is_kept and self._streak.tries and can_read(self.options.anchor):
            guess = self._try_to_undo(pending, frame)
            self._streak = self._streak.after(np, guess is not None)
            if guess is not None:
                return guess

        def advance(index: int, state: Streams) -> Streams:
            self._empty()
            self._cursor = state
            return self._again(pending, self._frames[index])

        self._empty()
        self._cursor, last = None, self._streak
        stride = partial(last.stride, np, length, min(self._slots, length))
        before: Streams = self._snapshots.reach(
            frame.index, advance, self.options.keep, SavedState.load, stride
        )
        advance(frame.index, before)
        self._streak = last.recomputed(np, is_kept)
        if on_repair := self._guard.guard.on_repair:
            on_repair(int(self._streak.repairs - last.repairs))
        return before

    def _room(self) -> int:
        assert self.keeping is not None
        length = len(self._frames)
        free = self.keeping.free_slots(self, 0, length - 1)
        return min(1 + max(free, 0), 2 * math.isqrt(length) + 2)

    def spans(self) -> list[Span]:
        self._slots = self._slots or self._room()
        return super().spans()

    def _try_to_undo(self, pending: PendingChecks, frame: Frame) -> Streams | None:
        """The step's input, if the inverse gives that. This waits for the device."""
        span, self._trial = self._guard, []
        try:
            before = super()._undo(pending, frame)
            error = max(
                (float(self._error(c, strict=True)) for c in self._trial), default=0.0
            )
        except (
            Exception
        ):  # A bad guess may crash the step. If the truth does, that raises.
            return None
        finally:
            self._trial = None
        if error > (limit := span.guard.repair_limit(span.noise)):
            return None
        span.guard.judge(frame.step.label, self.rebuilt, error, limit)
        return before

    def _judge(self, pending: PendingChecks, comparison: Comparison) -> None:
        if self._trial is None:
            super()._judge(pending, comparison)
        else:
            self._trial.append(comparison)

    def _sketches(
        self,
        sketch: Function,
        step: BoundStep,
        before: Streams,
        value: Tree,
        update: Update,
    ) -> list[Any]:
        """A recomputed input is right by itself, so the output must vouch for the step."""
        sketches = super()._sketches(sketch, step, before, value, update)
        for i in step.guarded_streams(self.rebuilt, before):
            sketches += map(sketch, quantities(_arrays, read(before[i]).detach()))
        if step.kind is Kind.ROUNDS:
            sketches += (
                sketch(update.state[i].detach()) for i in step.targets(update.state)
            )
        return sketches
