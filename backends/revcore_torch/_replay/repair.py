"""The runner that undoes steps where it can, and recomputes the others.

Of an exact segment the forward knows which steps those are, so its backward waits for a
device once. A floating-point one must compare each rebuilt state with its fingerprints.
"""

import bisect
import functools
import itertools
import math
from functools import partial
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from revcore._base.errors import MisshapenError
from revcore._base.state import Streams
from revcore._base.types import Tree
from revcore._numerics.grid import is_exact, read
from revcore._program.spans import Kind, Span
from revcore._program.steps import BoundStep
from revcore._strategies.binomial import Snapshots
from revcore._strategies.keeping import Keeping
from revcore._strategies.repair import DRIFT_SLOTS, Streak

from .. import _arrays
from .._arrays import can_read, is_captured
from .._spill import differences, total_loss
from .checkpoint import SavedState, detached
from .fingerprints import (
    as_row,
    crossed,
    fingerprints,
    misfits,
    mismatch,
    pieces_of,
    worst,
)
from .frame import Frame
from .guard import PendingChecks
from .kinks import tally_of
from .modes import Inverted
from .options import CallOptions
from .ranks import Ranks
from .sketches import Entry
from .slices import Slice
from .snapshot import snapshot


@final
class Repaired(Inverted):
    """Also keeps its first state, and recomputes each step whose inverse has drifted."""

    def __init__(
        self,
        options: CallOptions,
        keeping: Keeping | None,
        slots: int | None,
        steps: list[BoundStep],
        state: Streams,
    ) -> None:
        """With no `slots`, it has a few, or as many as its `keeping` has room for."""
        adds = bool(steps[0].enters) or is_exact(state)
        self.drifts = not adds and any(step.kind is not Kind.MOVES for step in steps)
        super().__init__(options, keeping)
        self._slots, self._entry = slots, steps[0]
        self._streak = Streak()
        self._snapshots: Snapshots[SavedState] | None = None
        self._fingerprints: dict[int, Entry] = {}
        self._tallies: dict[int, Entry] = {}
        self._seen: Tensor | None = None  # The tally of the latest guess.
        self._lossy: set[int] | None = None
        self._ranks = Ranks()
        anchor = options.anchor
        may_wait = anchor.is_cpu or self._on_drift == "raise" or slots
        self._waits = bool(may_wait) and not is_captured(anchor)
        if self._entry.enters:  # The caller's own tensors, which it may write.
            with torch.no_grad():
                state = state.map(partial(snapshot, sharing="for good"))
        self._first = self._keep(state)

    def _vouch(
        self, index: int, step: BoundStep, before: Streams, after: Streams
    ) -> None:
        if self.drifts and index:
            own = fingerprints(
                pieces_of(step, before), self._frames[index].pattern.held_to
            )
            self._fingerprints[index] = self.options.table.add(own, [])
            self.options.table = self._fingerprints[index][0]
        elif step.kind is Kind.MOVES and not self.drifts:
            self._try_inverse(index, step, before, after)

    def count_kinks(self, outputs: Tree, start: int) -> None:
        if not self.drifts:
            return
        counts = tally_of(outputs, start)
        if self._trial is not None:
            self._seen = counts
        elif counts is not None:
            entry = self._tallies[len(self._frames)] = self.options.table.add(
                [as_row(counts)], []
            )
            self.options.table = entry[0]

    def _try_inverse(
        self, index: int, step: BoundStep, before: Streams, after: Streams
    ) -> None:
        """That of a `Rearrange` computes nothing, so the forward can afford it."""
        old, new = (detached(state.map(read)) for state in (before, after))
        back = self._frames[index].replay(step.revert, new, None, old).state
        for i, pair in enumerate(zip(old, back, strict=True)):
            differs = differences(pair[:1], pair[1:]).any()
            if not (differs.is_cpu and can_read(differs)) or differs:
                self._spills.setdefault(index, {})[i] = total_loss(differs)

    def finish(self, state: Streams) -> None:
        super().finish(state)
        self._ranks.finish()

    def release(self) -> None:
        with self._lock:
            super().release()
            self._snapshots, self._streak = None, Streak()

    def spans(self) -> list[Span]:
        if self.drifts and self.keeping is not None and self.keeping.measures:
            self._slots = self._slots or self._room()
        return super().spans()

    def _room(self) -> int:
        if self.keeping is None or not self.keeping.measures:
            return DRIFT_SLOTS
        length = len(self._frames)
        free = self.keeping.free_slots(self, 0, length - 1)
        return min(1 + max(free, 0), 2 * math.isqrt(length) + 2)

    @functools.cached_property
    def _starts(self) -> list[int]:
        """The first frame of each step.

        Ranks have the same steps, but may cut one into other numbers of slices. So a
        repair counts whole steps.
        """
        steps = enumerate(self.steps())
        return [i for i, x in steps if type(x) is not Slice or not x.index]

    def _step_of(self, frame: Frame) -> int:
        return bisect.bisect_right(self._starts, frame.index) - 1

    def _undo(self, pending: PendingChecks, frame: Frame) -> Streams:
        index, snapshots = frame.index, self._snapshots
        if not self._waits or (self.drifts and not can_read(self.options.anchor)):
            return self._undo_or_spoil(pending, frame)
        is_kept = snapshots.holds(self._step_of(frame)) if snapshots else not index
        if not self.drifts:
            if self._lossy is None:
                self._lossy = self._find_lossy()
            if index not in self._lossy:
                return Inverted._undo(self, pending, frame)
        elif type(frame.step) is Slice and frame.step.index:
            return Inverted._undo(self, pending, frame)  # Its first slice is checked.
        elif not is_kept and self._streak.tries:
            guess = self._try_to_undo(pending, frame)
            self._streak = self._streak.after(np, guess is not None)
            if guess is not None:
                return guess
        return self._recompute(pending, frame, is_kept)

    def _find_lossy(self) -> set[int]:
        """The steps that have spilled more than they had room for."""
        found = [
            (i, spill) for i, own in self._spills.items() for spill in own.values()
        ]
        device = self.options.anchor.device
        counts = [spill.lost.to(device) for _, spill in found]
        known: Any = counts and _arrays.known(torch.stack(counts))
        known = known or [0] * len(counts)  # They are on the meta device.
        lossy = [False] * len(self._frames)
        for (i, spill), count in zip(found, known, strict=True):
            lossy[i] |= count > len(spill.places)
        touched = {i for (i, _), count in zip(found, known, strict=True) if count}
        self._spills = {i: self._spills[i] for i in touched if not lossy[i]}
        agreed = self._ranks.any([lossy[i] for i in self._starts], device)
        return set(itertools.compress(self._starts, agreed))

    def _recompute(
        self, pending: PendingChecks, frame: Frame, is_kept: bool
    ) -> Streams:
        """Replay a step from the nearest kept state, and give its input."""
        starts, length = self._starts, len(self._starts)
        while self.retained and not is_kept:  # Their room serves better for states.
            self.drop_residuals()
        if self._snapshots is None:
            self._granted = min(self._slots or self._room(), length)
            self._snapshots = Snapshots(length, self._granted, self._first)

        def again(state: Streams, frame: Frame) -> Streams:
            self._empty()
            self._cursor = state
            return self._again(pending, frame)

        def advance(step: int, state: Streams) -> Streams:
            frames = self._frames[starts[step] : starts[step + 1]]
            return functools.reduce(again, frames, state)

        def load(kept: SavedState) -> Streams:
            if kept is self._first and self._entry.enters:
                return detached(self._entry.enter(kept.load()).state)
            return kept.load()

        self._empty()
        self._cursor, last = None, self._streak
        stride = partial(last.stride, np, length, self._granted)
        before: Streams = self._snapshots.reach(
            self._step_of(frame), advance, self.options.keep, load, stride
        )
        again(before, frame)
        self._streak = last.recomputed(np, is_kept)
        if on_repair := self._guard.guard.on_repair:
            on_repair(int(self._streak.repairs - last.repairs))
        return before

    def _try_to_undo(self, pending: PendingChecks, frame: Frame) -> Streams | None:
        """The step's input, if the inverse gives that. This waits for the device."""
        span = self._guard
        limit = span.guard.repair_limit(span.noise)
        try:
            before, errors = self._guess(pending, frame)
            error = float(errors)
        except MisshapenError:
            raise
        except Exception:
            # A bad guess may crash the step. If the truth does, it raises.
            if self._ranks.used:  # The others may be inside a collective.
                raise
            before, error = None, math.inf
        if self._ranks.any([not error <= limit], self.options.anchor.device)[0]:
            return None
        span.guard.judge(frame.step.label, error, limit)
        return before

    def _guess(self, pending: PendingChecks, frame: Frame) -> tuple[Streams, Tensor]:
        """What the inverse gives, and its worst error."""
        step = frame.step.whole if type(frame.step) is Slice else frame.step
        later = pieces_of(step, self._cursor)
        allowance = self._guard.guard.allowance(self._guard.noise)
        self._trial = errors = []
        self._seen = None
        try:
            before = Inverted._undo(self, pending, frame)
        finally:
            self._trial = None
        if (entry := self._fingerprints.get(frame.index)) is not None:
            rows = entry[0].rows(entry[1])
            own = (
                allowance._replace(share=None) if step.kind is Kind.ADDS else allowance
            )
            errors += misfits(
                pieces_of(step, before), later, rows, frame.pattern.held_to, own
            )
        if (entry := self._tallies.get(frame.index)) and self._seen is not None:
            errors.append(
                crossed(entry[0].rows(entry[1])[0], self._seen) / allowance.for_kinks
            )
        return before, worst(errors, self.options.anchor)

    def _undo_or_spoil(self, pending: PendingChecks, frame: Frame) -> Streams:
        """With no wait there can be no repair, so what would be wrong becomes NaN."""
        if self.drifts and not frame.index:
            return self._recompute(pending, frame, is_kept=True)
        if self.drifts:
            before, error = self._guess(pending, frame)
            self._spoil(~(error <= self._guard.guard.repair_limit(self._guard.noise)))
            return before
        if self._on_drift == "nan":
            for spill in self._spills.get(frame.index, {}).values():
                self._spoil(spill.lost > len(spill.places))
        return Inverted._undo(self, pending, frame)

    def _compare(self, frame: Frame, *states: Streams) -> None:
        if self._trial is not None:
            before, after, again = (pieces_of(frame.step, state) for state in states)
            before = before if len(before) == len(after) else after
            streams = list(zip(before, after, again, strict=True))
            noise = self._guard.noise
            allowance = self._guard.guard.allowance(noise)
            self._trial.append(mismatch(streams, noise.held_to, allowance))
