"""A run of layers, each of which takes the previous one's output.

The rules:

1. The first state is always kept. Any other, and any residual, can be recomputed from it,
   so `Keeping` may drop them at any time.
2. A layer or the code after it may write its input. So a copy is made, and gives way to
   the original if that is still intact when the next layer is called.
3. A backward that frees the graph frees each state once it has passed it.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, cast, final

from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._program.steps import BoundStep, Update
from revcore._strategies import online

from .. import _arrays, _private
from .._budget.meter import storages
from .._budget.profiling import state_bytes
from .._lazy.reads import held_by
from .._replay.checkpoint import SavedState
from .._replay.frame import Frame
from .._replay.guard import PendingChecks
from .._replay.options import CallOptions
from .._replay.span import SpanRunner
from .layer_call import BoundCall, LayerCall, Outputs, streams


class Keeping:
    """What the runs of one forward keep. This keeps each layer's input, and no more.

    Attributes:
        counts_residuals: Whether it must see them before they are dropped.
    """

    counts_residuals = False

    def thin(self, run: "Run") -> None:
        """Drop what must go, now that `run` has grown."""
        run.drop_residuals(len(run.retained))

    def note(self, *tensors: Any) -> None:
        """These have been allocated."""

    def replays_at_once(self, run: "Run", start: int, index: int) -> bool:
        """Whether the steps from `start` to `index` may all hold their residuals."""
        return False

    def prepare(self, run: "Run", index: int) -> None:
        """Step `index` is about to be replayed."""

    def free_slots(self, run: "Run", index: int) -> int:
        """How many more states may be kept on the way to step `index`."""
        return index


class Sizes(NamedTuple):
    """The bytes of a step's state and its residuals, and the most that it takes at once."""

    state: int
    saved: int = 0
    work: int = 0


@final
class Run(SpanRunner):
    """See the module's rules.

    Attributes:
        kept: States, by the step that takes each.
        retained: The steps that still have the residuals of their forward.
        length: How many steps it is expected to have in the end.
        outputs: The last step's, to look for among the next call's arguments.
    """

    def __init__(self, options: CallOptions, keeping: Keeping) -> None:
        super().__init__(options)
        self.kept: dict[int, SavedState | None] = {}
        self.retained: deque[int] = deque()
        self.sizes: list[Sizes] = []
        self.outputs: Outputs = []
        self.length, self._keeping = 0, keeping
        self._insured: tuple[int, Streams, list[int], Streams] | None = None
        self._borrowed: list[int] = []

    def extend(
        self, call: LayerCall, remaining: int = 0, *, is_last: bool = True
    ) -> Any:
        """Make the call, and give its result. Its `Keeping` must then `thin` the run."""
        self.settle()
        index, state = len(self._frames), call.state
        aliases = state.map(Tensor.detach)
        copies = aliases.map(Tensor.clone)
        self._insured = index, aliases, _private.versions(aliases), copies
        self.kept[index], self.length = None, index + 1 + remaining
        self.sizes[index:] = [Sizes(state_bytes(state))]  # A call may have failed.
        if (counts := self._keeping.counts_residuals) and not self.is_offloaded:
            self._keeping.note(copies)
        # Hooks take a state at once, and must see the same whoever writes what.
        if is_last or self.options.store or _private.saved_tensor_hooks():
            self.settle(trust=False)
        del aliases, copies
        update, _, _ = self.apply(BoundCall(call.label, _arrays, call), state)
        if self._sketch is not None:
            count = 1 if call.stop else len(update.state)
            self._guard.end_with(self._frames[-1].sketches, count)
        self.outputs = [(weakref.ref(x), _private.version(x)) for x in update.state]
        given, result = [*state, *call.others], call.finish()
        if counts:
            self._keeping.note(update.state)
            self._count_residuals(given)
        return result

    @property
    def is_offloaded(self) -> bool:
        return self.options.frees(self.options.anchor.device)

    def settle(self, *, trust: bool = True) -> None:
        """Keep the last step's input or its copy (rule 2)."""
        if self._insured is not None:
            (index, aliases, versions, copies), self._insured = self._insured, None
            if index in self.kept:
                intact = trust and _private.versions(aliases) == versions
                own = aliases.map(
                    lambda x, y: x if intact and _is_whole(x) else y, copies
                )
                self.kept[index] = self.options.keep(own)

    def drop_state(self, index: int | None = None) -> None:
        """That of step `index`, or else the one that will be missed least."""
        if index is None:
            kept = sorted(self.kept)
            index = online.least_missed(kept, max(self.length, kept[-1] + 1))
        del self.kept[index]
        if self._insured is not None and self._insured[0] == index:
            self._insured = None

    def drop_residuals(self, count: int = 1) -> None:
        """Those of the earliest steps, which the backward needs last."""
        for _ in range(count):
            self._frames[self.retained.popleft()].empty()

    def nan_factor(self, index: int) -> Tensor | None:
        if index in self.retained and not _private.graph_is_retained():
            return self._nan_factor
        return super().nan_factor(index)

    def release(self) -> None:
        with self._lock:
            super().release()
            while self._borrowed:
                self.kept.pop(self._borrowed.pop(), None)

    def _record(
        self, frame: Frame, step: BoundStep, state: Streams, *args: Any
    ) -> tuple[Update, Tree, Tree, list[Tensor]]:
        call, retain = cast(BoundCall, step).call, self._keeping.counts_residuals
        result = frame.record(step, state, self, self._sketch, retain=retain)
        if frame.context.modules.stashes:
            call.stop = None
        return result

    def _count_residuals(self, given: list[Tensor]) -> None:
        """Those that the last step has made, and that nothing but the graph holds."""
        frame = self._frames[-1]
        older = set(
            map(id, storages(given, frame.context.modules.watched, frame.outside()))
        )
        saved = storages([held_by(residual.tensor) for residual in frame.residuals()])
        made = {id(s): s for s in saved if id(s) not in older}.values()
        self._keeping.note(*made)
        self.sizes[-1] = self.sizes[-1]._replace(saved=sum(s.nbytes() for s in made))
        self.retained.append(frame.index)

    def _sketches(
        self,
        sketch: Function,
        step: BoundStep,
        before: Streams,
        value: Tree,
        update: Update,
    ) -> list[Any]:
        call = cast(BoundCall, step).call
        witnesses = call.witnesses if call.stop else None
        return super()._sketches(sketch, step, before, witnesses, update)

    def _fill(self, pending: PendingChecks, index: int) -> None:
        self._empty()
        self.settle()
        is_final = not _private.graph_is_retained()
        for later in [
            i for i in (self.kept if is_final else self._borrowed) if i > index
        ]:
            self.kept.pop(later, None)  # Rule 3.
        while self.retained and self.retained[-1] >= index:
            self._frames[self.retained.pop()].empty()
        self._keeping.prepare(self, index)
        position = max(i for i in self.kept if i <= index)
        state = cast(SavedState, self.kept[position]).load()
        at_once = self._keeping.replays_at_once(self, position, index)
        while position < index:
            free = 0 if at_once else self._keeping.free_slots(self, index)
            stop = position + online.stride(index - position, free)
            for i in range(position, stop):
                after = self._step(pending, i, state, fill=at_once)
                for module, *_ in self._frames[i].context.modules.records.values():
                    _private.reshard(module)
                state = self._taken(after, self._call(i + 1).takes)
                del after
            if (position := stop) < index:
                self._keeping.note(state)
                self.kept[position] = self.options.keep(state)
                self._borrowed.append(position)
        if index and is_final:
            self.kept.pop(index, None)
        self._call(index).is_last_replay = True
        self._step(pending, index, state, fill=True)

    def _call(self, index: int) -> LayerCall:
        return cast(BoundCall, self._frames[index].step).call

    def _step(
        self, pending: PendingChecks, index: int, state: Streams, *, fill: bool
    ) -> Streams:
        try:
            return self._redo(pending, self._frames[index], state, fill=fill)
        finally:
            (call := self._call(index)).close()
            call.parts = None

    @staticmethod
    def _taken(outputs: Streams, takes: Sequence[int]) -> Streams:
        return streams([outputs[k] for k in takes])


def _is_whole(x: Tensor) -> bool:
    """Whether keeping `x` keeps no more than its own elements."""
    plain = type(x) is Tensor
    return not plain or x.untyped_storage().nbytes() <= x.numel() * x.element_size()
