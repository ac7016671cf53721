"""The kinds of span, which differ in where a move's input comes from."""

import bisect
from typing import final

import torch
from torch import Tensor

from revcore._base.types import State, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import how_rebuilt
from revcore._program.spans import Mode
from revcore._program.steps import Couple, Enter, Kind, Leave, Move, Update
from revcore._strategies.binomial import Snapshots
from revcore_torch import _private

from .checkpoint import Kept, bare, pinned
from .frame import Frame
from .guard import Audit
from .slices import Slice, sliced_call, slices_of
from .span import Setting, Span


def new_span(setting: Setting, mode: Mode, slots: int | None, state: State) -> Span:
    """An empty span that starts at `state`."""
    if mode == "invert":
        return Inverted(setting, state)
    if slots is None:
        return Recomputed(setting, state)
    return Binomial(setting, state, slots)


@final
class Inverted(Span):
    """Keeps its last state, and undoes its moves one by one.

    A cursor holds the input of move `position`. The kept state and the cursor are
    never both absent, and either leads to any move.
    """

    def __init__(self, setting: Setting, state: State) -> None:
        super().__init__(setting)
        self.rebuilt = how_rebuilt(state)
        self._kept: Kept | None = None
        self._cursor: State = None
        self._position = 0

    def apply(self, move: Move, state: State) -> tuple[Update, Tree, Tree]:
        if (call := sliced_call(move, state)) is None:
            return super().apply(move, state)
        assert isinstance(move, Couple)
        apply = super().apply
        value = call.join([apply(*pair)[1] for pair in slices_of(move, call, state)])
        return move.update(state, value), value, None

    def finish(self, state: State) -> None:
        super().finish(state)
        self._kept = self._setting.keep(state)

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
            self._cursor = self._again(
                self._frames[self._position], audit, move_on=True
            )
            self._position += 1
        if self._position == index:
            self._again(self._frames[index], audit, move_on=False)
        while self._position > index:
            self._empty()
            self._cursor = self._undo(self._frames[self._position - 1], audit)
            self._position -= 1
        if self._position == 0 and self._kept is not None:
            self._cursor = None

    def _again(self, frame: Frame, audit: Audit, *, move_on: bool) -> State:
        """Replay the move at the cursor: for its output, or else to fill its slots."""
        move = frame.move
        if not isinstance(move, Slice):
            return self._redo([frame], pinned(self._cursor), audit, fill=not move_on)
        value = self._replay_slice(frame, move, audit)
        if not move_on:
            return None
        self._empty()
        return move.shift(self._cursor, value, undo=False)

    def _replay_slice(self, frame: Frame, move: Slice, audit: Audit) -> Tensor:
        value: Tensor = self._replay(frame, move.taken_from(self._cursor), audit)[0]
        self._filled.append(frame)
        return value.detach()

    def _undo(self, frame: Frame, audit: Audit) -> State:
        """Replay the move before the cursor, and return its input."""
        move, after = frame.move, self._cursor
        if isinstance(move, Slice):
            return move.shift(after, self._replay_slice(frame, move, audit), undo=True)
        value = before = None
        inputs: dict[int, Tensor] = {}
        if not isinstance(move, Couple):
            with frame.restored(), torch.no_grad():
                before = bare(move.revert(after, None, frame.like))
        with frame.refilling():
            if before is None:
                inputs = {i: frame.leaf(i, read(after[i])) for i in move.inputs(after)}
                value, _ = move.evaluate(*(inputs[i] for i in move.inputs(after)))
                with torch.no_grad():
                    before = bare(move.revert(after, value, frame.like))
            if move.kind is not Kind.ADDS:
                move.update(frame.leaves(before, move.targets(before)), value)
        self._filled.append(frame)
        self._vouch(frame, audit, value, before, after)
        frame.drop_sample()
        if self.rebuilt == "exactly":
            for i, view in inputs.items():
                frame.defer(i, view, after[i])
        return before


@final
class Recomputed(Span):
    """Keeps its first state, and replays its moves from there."""

    def __init__(self, setting: Setting, state: State) -> None:
        super().__init__(setting)
        self._kept = setting.keep(state)

    def _fill(self, index: int, audit: Audit) -> None:
        self._empty()
        self._redo(self._frames[: index + 1], self._kept.load(), audit, fill=True)


@final
class Binomial(Span):
    """Keeps a few states, and replays one step at a time."""

    def __init__(self, setting: Setting, state: State, slots: int) -> None:
        super().__init__(setting)
        self._kept, self._slots = setting.keep(state), slots
        self._starts: list[int] = []  # Each step's first move, which may be an `Enter`.
        self._snapshots: Snapshots[Kept] | None = None

    def adopt(self, frame: Frame, value: Tree, before: State, after: State) -> None:
        entered = self._frames and isinstance(self._frames[-1].move, Enter)
        if not entered and not isinstance(frame.move, Leave):
            self._starts.append(len(self._frames))
        super().adopt(frame, value, before, after)

    def tidy(self) -> None:
        with self._lock:
            super().tidy()
            self._snapshots = None

    def _fill(self, index: int, audit: Audit) -> None:
        self._empty()
        starts, frames = self._starts, self._frames

        def advance(step: int, state: State) -> State:
            return self._redo(
                frames[starts[step] : starts[step + 1]], state, audit, fill=False
            )

        if self._snapshots is None:
            self._snapshots = Snapshots(len(starts), self._slots, self._kept)
        step = bisect.bisect_right(starts, index) - 1
        state = self._snapshots.reach(step, advance, self._setting.keep, Kept.load)
        self._redo(frames[starts[step] : index + 1], state, audit, fill=True)
