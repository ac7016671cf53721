"""A run of wrapped layers.

A layer or the code after it may write its input. So a copy is made, and gives way to the
original if that is still intact when the next layer is called.
"""

import weakref
from collections.abc import Hashable
from typing import Any, cast, final

from torch import Tensor

from revcore._base.callables import find
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._program.steps import BoundStep, Update
from revcore._strategies import online
from revcore._strategies.keeping import Keeping

from .. import _arrays, _private
from .._budget.meter import state_bytes
from .._replay.guard import PendingChecks
from .._replay.options import CallOptions
from .._replay.run import Run
from .._replay.sizes import Subject
from .layer_call import BoundCall, LayerCall, Outputs, is_stream, streams


@final
class LayerRun(Run):
    """See the module's docstring.

    Attributes:
        outputs: The last step's, to look for among the next call's arguments.
    """

    def __init__(self, options: CallOptions, keeping: Keeping) -> None:
        super().__init__(options, keeping)
        self.outputs: Outputs = []
        self._kind: Hashable = None
        self._attention_costs: dict[int, int] = {}  # Where its results are kept.
        self._undecided: tuple[int, Streams, list[int], Streams] | None = None

    def extend(self, call: LayerCall, remaining: int = 0, kind: Hashable = None) -> Any:
        """Make the call, and give its result. Its `Keeping` must then `thin` the run."""
        self.keep_input()
        index = len(self._frames)
        state = call.state
        self._kind = kind
        if self.arrive(remaining):
            if self.keeping.measures:
                self.keeping.make_room(lambda: state_bytes(state))
            aliases = state.map(Tensor.detach)
            copies = aliases.map(Tensor.clone)
            self._undecided = index, aliases, _private.versions(aliases), copies
            if not self.is_offloaded:
                self.keeping.note(copies)
            del aliases, copies
        # Hooks take a state at once, and must see the same whoever writes what.
        if not remaining or self.options.store or _private.saved_tensor_hooks():
            self.keep_input(trust=False)
        update, _, _ = self.apply(BoundCall(call.label, _arrays, call), state)
        if call.is_tiled:
            self.stays_whole = True
        if self._sketch is not None:
            self._guard.end_with(
                self._frames[-1].sketches, 1 if call.stop else len(update.state)
            )
        self.outputs = [(weakref.ref(x), _private.version(x)) for x in update.state]
        self.keeping.note(update.state)
        if call.results and call.parts:
            self.keeping.note(find(call.results, Tensor))
            self._attention_costs[index] = call.parts.attention_cost
        return call.finish()

    def keep_input(self, *, trust: bool = True) -> None:
        """Keep the last step's input, or its copy."""
        if self._undecided is not None:
            (index, aliases, versions, copies), self._undecided = self._undecided, None
            intact = trust and _private.versions(aliases) == versions
            self.keep(
                index,
                aliases.map(lambda x, y: x if intact and _is_whole(x) else y, copies),
            )

    def drop_residuals(self) -> None:
        index = self.retained[0]
        super().drop_residuals()
        if cost := self._attention_costs.get(index):
            nbytes = sum(x.nbytes for x in find(self._call(index).results, Tensor))
            own = self.sizes[index]
            if not online.result_pays(cost, nbytes, own.cost, own.saved):
                self.drop_result(index)

    def drop_result(self, index: int | None = None) -> bool:
        index = next(iter(self._attention_costs), None) if index is None else index
        if index is None or self._attention_costs.pop(index, None) is None:
            return False
        self._call(index).results = []
        return True

    def _forget(self, index: int) -> None:
        super()._forget(index)
        if self._undecided is not None and self._undecided[0] == index:
            self._undecided = None

    def _subject(self, step: BoundStep, state: Streams) -> Subject:
        others = cast(BoundCall, step).call.others
        # Of what all layers share, such as a bias, the sum of gradients and the next term.
        shared = sum(x.nbytes for x in others if x.requires_grad and is_stream(x))
        return Subject(self._kind, [*state, *others], 2 * shared, is_wrapped=True)

    def adopt(self, frame: Any, *args: Any) -> None:
        if frame.context.modules.stashes:
            frame.step.call.stop = None
        super().adopt(frame, *args)

    def _sketches(
        self,
        sketch: Function,
        step: BoundStep,
        value: Tree,
        update: Update,
    ) -> list[Any]:
        call = cast(BoundCall, step).call
        vouching = call.parts and call.vouching
        return super()._sketches(sketch, step, vouching or None, update)

    def _fill(self, pending: PendingChecks, index: int) -> None:
        self.keep_input()
        super()._fill(pending, index)

    def _pass(
        self, pending: PendingChecks, index: int, state: Streams, *, fill: bool
    ) -> Streams:
        try:
            outputs = super()._pass(pending, index, state, fill=fill)
        finally:
            self._call(index).end_replay()
        return streams([outputs[k] for k in self._call(index + 1).takes])

    def _reach(self, pending: PendingChecks, index: int, state: Streams) -> None:
        self._call(index).is_last_replay = True
        try:
            super()._reach(pending, index, state)
        finally:
            self._call(index).end_replay()
        if self._attention_costs and not _private.graph_is_retained():
            self.drop_result(index)

    def _call(self, index: int) -> LayerCall:
        return cast(BoundCall, self._frames[index].step).call


def _is_whole(x: Tensor) -> bool:
    """Whether keeping `x` keeps no more than its own elements."""
    plain = type(x) is Tensor
    return not plain or x.untyped_storage().nbytes() <= x.numel() * x.element_size()
