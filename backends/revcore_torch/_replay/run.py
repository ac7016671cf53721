"""The runner that recomputes: a chain of steps, each of which takes the last one's output.

The rules:

1. The first state is always kept. Any other, and any residual, can be recomputed from it,
   so its `Keeping` may drop them at any time.
2. A backward that frees the graph frees each state once it has passed it.
"""

import bisect
import itertools
from typing import cast

from revcore._base.state import Streams
from revcore._program.spans import Span
from revcore._strategies import online
from revcore._strategies.keeping import Keeping

from .. import _private
from .._budget.meter import planes_of
from .checkpoint import SavedState
from .guard import PendingChecks
from .options import CallOptions
from .span import SpanRunner


class Run(SpanRunner):
    """See the module's rules. Call `arrive` before each step, and `keep` if it says so."""

    keeping: Keeping

    def __init__(self, options: CallOptions, keeping: Keeping) -> None:
        super().__init__(options, keeping)
        self._kept: dict[int, SavedState | None] = {}
        self._loaded: dict[int, Streams] = {}
        self._pinned = {0}
        self._borrowed: list[int] = []

    def arrive(self, remaining: int) -> bool:
        """Whether to keep the input of the next step, after which so many are expected."""
        index = len(self._frames)
        self.length = index + 1 + remaining
        self.planned = self.planned or self.length
        if index not in self._kept and (not index or self.keeping.wants(self, index)):
            self._kept[index] = None
            self.places.append(index)
        while self.retained and not self.keeping.retains(self, self.retained[0]):
            self.drop_residuals()
        return index in self._kept

    def keep(self, index: int, state: Streams, *, for_good: bool = False) -> None:
        """Keep the input of that step, unless its place has been given up meanwhile."""
        if for_good:
            self._pinned.add(index)
            if index not in self._kept:
                bisect.insort(self.places, index)
        elif index not in self._kept:
            return
        if index < len(self._frames):
            state = self._frames[index].step.to_keep(state)
        self._kept[index] = self.options.keep(state)
        if self.keeping.measures and not self.is_offloaded:
            self.keeping.note(planes_of(state))

    def drop_state(self, index: int | None = None) -> bool:
        if index is None:
            places = [0, *(i for i in self.places if i not in self._pinned)]
            if len(places) == 1:
                return False
            index = online.least_missed(places, max(self.length, places[-1] + 1))
        if index in self._pinned or index not in self._kept:
            return False
        self._forget(index)
        return True

    def _forget(self, index: int) -> None:
        if index in self._kept:
            self._loaded.pop(index, None)
            del self._kept[index], self.places[bisect.bisect_left(self.places, index)]

    def drop_residuals(self) -> None:
        """Those of the earliest step, which the backward needs last."""
        self._frames[self.retained.popleft()].empty()

    def start_of(self, index: int) -> int:
        """The nearest step up to `index` whose input is kept."""
        return self.places[bisect.bisect_right(self.places, index) - 1]

    def take_back(self) -> None:
        """Undo what the last step has done to its modules, tensors and generators."""
        self._frames[-1].context.take_back()

    def spans(self) -> list[Span]:
        count = len(self._frames)
        stored = self.retained[0] if self.retained else count
        ends = [*(i for i in self.places if i < stored), stored]
        spans = [
            Span("recompute", start, stop, self.keeping.slots_from(self, position))
            for position, (start, stop) in enumerate(itertools.pairwise(ends))
        ]
        return [*spans, Span("keep", stored, count)] if self.retained else spans

    def release(self) -> None:
        with self._lock:
            super().release()
            self._loaded.clear()
            while self._borrowed:
                self._forget(self._borrowed.pop())

    def _fill(self, pending: PendingChecks, index: int) -> None:
        self._empty()
        keeping, is_final = self.keeping, not _private.graph_is_retained()
        while self._borrowed and self._borrowed[-1] > index:
            self._forget(self._borrowed.pop())
        while is_final and index < self.places[-1] not in self._pinned:
            self._forget(self.places[-1])  # Rule 2.
        while self.retained and self.retained[-1] >= index:
            self._frames[self.retained.pop()].empty()
        keeping.make_room(lambda: self.sizes[index].work)
        position = self.start_of(index)
        state = self._load(position)
        at_once = keeping.replays_at_once(self, position, index)
        while position < index:
            free = 0 if at_once else keeping.free_slots(self, position, index)
            stop = position + online.stride(index - position, free)
            for i in range(position, stop):
                state = self._pass(pending, i, state, fill=at_once)
                if i + 1 < index:  # The backward needs that one next.
                    self._frames[i].context.modules.reshard()
            if (position := stop) < index:
                self._kept[position] = None
                bisect.insort(self.places, position)
                self._borrowed.append(position)
                self.keep(position, state)
        if is_final and index not in self._pinned:
            self._forget(index)
        self._reach(pending, index, state)

    def _load(self, index: int) -> Streams:
        """The hooks of Torch's own checkpoint give each tensor once in a backward."""
        state = self._loaded.get(index) or cast(SavedState, self._kept[index]).load()
        if self.options.is_hooked:
            self._loaded[index] = state
        return state

    def _pass(
        self, pending: PendingChecks, index: int, state: Streams, *, fill: bool
    ) -> Streams:
        """Replay a step on the way to another, and give the next one's input."""
        return self._redo(pending, self._frames[index], state, fill=fill)

    def _reach(self, pending: PendingChecks, index: int, state: Streams) -> None:
        """Replay the step that the backward has asked for."""
        self._redo(pending, self._frames[index], state, fill=True)
