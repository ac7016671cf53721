"""Spans: where a move's input comes from when the backward asks for its slots.

Nothing here assumes an order. A backward may start at any move, skip those that saved
nothing, stop early, or be followed by another.
"""

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from revcore import _guard
from revcore._grid import read
from revcore._moves import Apply, Couple, Kind, Move, Update
from revcore._state import each
from revcore._types import State, Tree

from . import _private
from ._ambience import Ambience
from ._arrays import flatten
from ._audit import Audit, Claim, auditing, can_read, errors
from ._frame import Diverged, Frame, Slot
from ._kept import Kept, bare


class Span(abc.ABC):
    """Moves whose slots are refilled from one kept state."""

    rebuilt: _guard.Rebuilt

    def __init__(self, guard: _guard.Guard, ambience: Ambience) -> None:
        self._guard, self._ambience = guard, ambience
        self._frames: list[Frame] = []
        self._filled: list[Frame] = []
        self._lock = threading.RLock()
        self._poison: Tensor | None = None
        self._dtypes = set(ambience.autocast_dtypes)

    def apply(self, move: Move, state: State) -> tuple[Update, Tree, Tree]:
        """Run the next move of the forward."""
        frame = Frame(move, len(self._frames), self._ambience, state)
        self._frames.append(frame)
        update, value, aux = frame.record(self, state)
        if self._guard.on_drift != "ignore":
            seen = self._witnesses(frame, value, state, update.state)
            frame.references = self._measure(_guard.reference, seen)
            self._dtypes.update(x.dtype for x in seen)
        if self._guard.on_drift == "nan":
            outputs = each(read, update.state) if value is None else value
            for x in flatten((outputs, aux))[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(partial(_poisoned, weakref.ref(self), frame.index))
        return update, value, aux

    def finish(self, state: State) -> None:
        """End the forward at `state`."""
        if self._guard.on_drift != "ignore":
            (self._scale,) = self._measure(_guard.yardstick, [state])
            self._tolerance = self._guard.limit("torch", self.rebuilt, self._dtypes)

    def fetch(self, slot: Slot) -> Tensor:
        with self._lock:
            if slot.tensor is None:
                self._refill(slot.index)
            tensor = slot.tensor
            assert tensor is not None
            # A graph that is retained would hold every slot full. One that is not drops
            # each slot with its node. A move's own forward still needs them all.
            if self._filled and _private.graph_is_retained():
                slot.tensor = None
            return tensor

    def tidy(self) -> None:
        with self._lock:
            self._empty()
            self._poison = None

    @abc.abstractmethod
    def _fill(self, index: int, audit: Audit) -> None:
        """Fill the slots of move `index`."""

    def _refill(self, index: int) -> None:
        with auditing() as audit:
            audit.spans.add(self)
            try:
                self._fill(index, audit)
            except Diverged as diverged:
                self._give_up(index, audit, diverged)
            if _private.backward_id() is None:
                audit.spans.clear()  # The caller has yet to read the slot.

    def _give_up(self, index: int, audit: Audit, diverged: Diverged) -> None:
        on_drift = self._guard.on_drift
        if self._guard.observer is not None:
            frame, on_drift = self._frames[index], "nan"
            self._guard.observer(frame.move.label, torch.inf, self._tolerance)
        # A router fed with NaN may take any path, and loss scaling must still go on.
        if on_drift == "nan" or (
            on_drift == "raise" and can_read(self._scale) and not self._scale.isfinite()
        ):
            self._poison = self._scale * torch.nan
            self._frames[index].fill_with_nan()
            self._filled.append(self._frames[index])
            return
        audit.verify()  # An earlier drift would be the cause.
        raise diverged.error from None

    def _empty(self) -> None:
        while self._filled:
            self._filled.pop().empty()

    def _redo(self, frame: Frame, state: State, audit: Audit, *, fill: bool) -> State:
        """Replay a move from its input, and return its output."""
        move = frame.move
        with frame.refilling():
            state = frame.leaves(state, move.inputs(state) + move.targets(state))
            update, value, _ = move.apply(protected(move, state))
        if fill:
            self._filled.append(frame)
        else:
            frame.empty()
        self._vouch(frame, audit, value, state, update.state)
        return bare(update.state)

    def _vouch(
        self, frame: Frame, audit: Audit, value: Tree, before: State, after: State
    ) -> None:
        """Have a replay compared with the forward."""
        if not frame.references:
            return
        sketches = self._measure(
            _guard.sketch, self._witnesses(frame, value, before, after)
        )
        about = self._guard, frame.move.label, self.rebuilt, self._tolerance
        claims = [
            Claim(*about, kept, new, self._scale)
            for kept, new in zip(frame.references, sketches, strict=True)
        ]
        if self._guard.on_drift == "raise":
            audit.claims += claims
        else:
            factor = torch.where(errors(claims).max() > self._tolerance, torch.nan, 1.0)
            self._poison = factor if self._poison is None else self._poison * factor

    def _witnesses(
        self, frame: Frame, value: Tree, before: State, after: State
    ) -> list[Tensor]:
        state = after if self.rebuilt == "by recomputation" else before
        indices = _guard.watched(frame.move, self.rebuilt, state)
        return _guard.witnesses("torch", value, state, indices)

    def _measure(
        self, how: Callable[..., Tensor], subjects: Sequence[Any]
    ) -> list[Tensor]:
        with contextlib.ExitStack() as stack:
            self._ambience.suspend_autocast(stack)
            return [how("torch", x) for x in subjects]

    def poison(self, index: int) -> Tensor | None:
        """NaN if move `index`, or one that the backward has passed, drifted; else 1."""
        with self._lock:
            if self._frames[index] not in self._filled:
                self._refill(index)
            return self._poison


@_private.never_compiled
def _poisoned(span: weakref.ref[Span], index: int, cotangent: Tensor | None) -> Any:
    if cotangent is None or (alive := span()) is None:
        return None
    poison = alive.poison(index)
    return None if poison is None else cotangent * poison.to(cotangent)


@final
class Inverted(Span):
    """Keeps its last state, and undoes its moves one by one.

    A cursor holds the input of move `position`. The kept state and the cursor are
    never both absent, and either leads to any move.
    """

    def __init__(self, guard: _guard.Guard, ambience: Ambience, state: State) -> None:
        super().__init__(guard, ambience)
        self.rebuilt = _guard.how_rebuilt(state)
        self._kept: Kept | None = None
        self._cursor: State = None
        self._position = 0

    def finish(self, state: State) -> None:
        super().finish(state)
        self._kept = Kept(state)

    def tidy(self) -> None:
        with self._lock:
            super().tidy()
            if self._kept is not None:
                self._cursor = None

    def _fill(self, index: int, audit: Audit) -> None:
        self._empty()
        if self._kept is not None and (self._cursor is None or self._position < index):
            self._cursor, self._position = self._kept.load(), len(self._frames)
        if not _private.graph_is_retained():
            self._kept = None
        while self._position < index:
            frame = self._frames[self._position]
            self._cursor = self._redo(frame, self._cursor, audit, fill=False)
            self._position += 1
        if self._position == index:
            self._redo(self._frames[index], self._cursor, audit, fill=True)
        while self._position > index:
            self._empty()
            self._cursor = self._undo(self._frames[self._position - 1], audit)
            self._position -= 1
        if self._position == 0 and self._kept is not None:
            self._cursor = None

    def _undo(self, frame: Frame, audit: Audit) -> State:
        """Replay the move before the cursor, and return its input."""
        move, after = frame.move, self._cursor
        value = before = None
        if not isinstance(move, Couple):
            with frame.restored(), torch.no_grad():
                before = bare(move.revert(after, None, frame.like))
        with frame.refilling():
            if before is None:
                inputs = (frame.leaf(i, read(after[i])) for i in move.inputs(after))
                value, _ = move.evaluate(*inputs)
                with torch.no_grad():
                    before = bare(move.revert(after, value, frame.like))
            if move.kind is not Kind.ADDS:
                move.update(frame.leaves(before, move.targets(before)), value)
        self._filled.append(frame)
        self._vouch(frame, audit, value, before, after)
        return before


@final
class Recomputed(Span):
    """Keeps its first state, and replays its moves from there."""

    rebuilt = "by recomputation"

    def __init__(self, guard: _guard.Guard, ambience: Ambience, state: State) -> None:
        super().__init__(guard, ambience)
        self._kept = Kept(state)

    def _fill(self, index: int, audit: Audit) -> None:
        self._empty()
        state = self._kept.load()
        for frame in self._frames[: index + 1]:
            state = self._redo(frame, state, audit, fill=True)


def protected(move: Move, state: State) -> State:
    """What to hand to `move`. A layer may write its input, so it gets a copy."""
    return each(torch.clone, state) if isinstance(move, Apply) else state
