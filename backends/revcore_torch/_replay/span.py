"""A span: moves whose slots are refilled, and checked, when the backward asks for them.

Nothing here assumes an order. A backward may start at any move, skip those that saved
nothing, stop early, or be followed by another.
"""

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revcore._base.state import each
from revcore._base.types import State, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import (
    Guard,
    Rebuilt,
    largest,
    reference,
    sketch,
    witnesses,
    yardstick,
)
from revcore._offload.destination import Destination
from revcore._program.steps import Apply, Couple, Move, Update
from revcore_torch import _private
from revcore_torch._arrays import flatten
from revcore_torch._context.settings import Ambience
from revcore_torch._offload.store import Shelf

from .checkpoint import Kept, bare
from .frame import Diverged, Frame, Slot
from .guard import Audit, Claim, auditing, can_read, errors


class Setting(NamedTuple):
    """What the spans of one forward share."""

    guard: Guard
    ambience: Ambience
    destination: Destination | None
    shelf: Shelf | None

    def frees(self, device: torch.device) -> bool:
        """Whether a kept state leaves the memory of `device`."""
        to = self.destination
        return to is not None and (to.folder is not None or device.type != "cpu")

    def keep(self, state: State) -> Kept:
        hooks = self.shelf.hooks() if self.shelf else contextlib.nullcontext()
        with hooks, torch.enable_grad():
            return Kept(state)


class Span(abc.ABC):
    """Moves whose slots are refilled from kept states."""

    rebuilt: Rebuilt = "by recomputation"

    def __init__(self, setting: Setting) -> None:
        self._setting, self._guard = setting, setting.guard
        self.ambience = setting.ambience  # Of the next move.
        self._frames: list[Frame] = []
        self._filled: list[Frame] = []
        self._lock = threading.RLock()
        self._poison: Tensor | None = None
        self._taints: list[Tensor] = []  # Poison that outlives the span.
        self._dtypes = set(setting.ambience.autocast_dtypes)

    def apply(self, move: Move, state: State) -> tuple[Update, Tree, Tree]:
        """Run the next move of the forward."""
        frame = Frame(move, self.ambience, state)
        frame.guarded = self._guard.on_drift != "ignore"
        update, value, aux = self._record(frame, state)
        self.adopt(frame, value, state, update.state)
        # A hook that steps a weight may fire before any slot is read, as a bias's does.
        if self._guard.on_drift == "nan" or frame.has_stepping_hooks():
            outputs = each(read, update.state) if value is None else value
            for x in flatten((outputs, aux))[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(
                        partial(_on_arrival, weakref.ref(frame), self._taints)
                    )
        return update, value, aux

    def adopt(self, frame: Frame, value: Tree, before: State, after: State) -> None:
        """Take charge of a move that has just run."""
        frame.belong_to(self, len(self._frames))
        self._frames.append(frame)
        if self._guard.on_drift != "ignore":
            frame.references = self._measure(reference, frame, value, before, after)
        frame.drop_sample()

    def finish(self, state: State) -> None:
        """The forward has reached `state`, which may be the span's last."""
        if self._guard.on_drift != "ignore":
            self._scale = self._yardstick(state)
            self._tolerance = self._guard.limit("torch", self.rebuilt, self._dtypes)

    def fetch(self, slot: Slot) -> Tensor | None:
        with self._lock:
            if slot.tensor is None and slot.remake is None:
                self._refill(slot.index)
            if slot.remake is not None:
                slot.tensor, slot.remake = slot.remake(), None
                slot.version = _private.version(slot.tensor)
            tensor = slot.tensor
            assert tensor is not None
            # A graph that is retained would hold every slot full. One that is not drops
            # each slot with its node.
            if _private.graph_is_retained():
                slot.tensor = None
            return tensor

    def poison(self, index: int) -> Tensor | None:
        with self._lock:
            if self._frames[index] not in self._filled:
                self._refill(index)
            return self._poison

    def tidy(self) -> None:
        with self._lock:
            self._empty()
            self._poison = None

    @abc.abstractmethod
    def _fill(self, index: int, audit: Audit) -> None:
        """Fill the slots of move `index`."""

    def _record(self, frame: Frame, state: State) -> tuple[Update, Tree, Tree]:
        return frame.record(state)

    def _yardstick(self, state: State) -> Tensor:
        # The last move's references describe it already, unless that is a coupling.
        last = self._frames[-1]
        with self._setting.ambience.without_autocast():
            if self.rebuilt == "by recomputation" and not isinstance(last.move, Couple):
                return cast(Tensor, largest("torch", last.references))
            return cast(Tensor, yardstick("torch", state))

    def _refill(self, index: int) -> None:
        with auditing() as audit, torch.inference_mode(False), torch.no_grad():
            audit.spans.add(self)
            try:
                self._fill(index, audit)
            except Diverged as diverged:
                self._give_up(index, audit, diverged)
            if _private.backward_id() is None:
                audit.spans.clear()  # The caller has yet to read the slot.

    def _give_up(self, index: int, audit: Audit, diverged: Diverged) -> None:
        on_drift, frame = self._guard.on_drift, self._frames[index]
        if self._guard.observer is not None:
            self._guard.observer(frame.move.label, torch.inf, self._tolerance)
            on_drift = "nan"
        # A router fed with NaN may take any path, and loss scaling must still go on.
        if on_drift == "nan" or (
            on_drift == "raise" and can_read(self._scale) and not self._scale.isfinite()
        ):
            self._poison = self._scale * torch.nan
            frame.fill_with_nan()
            self._filled.append(frame)
            return
        audit.verify()  # An earlier drift would be the cause.
        raise diverged.error from None

    def _empty(self) -> None:
        while self._filled:
            self._filled.pop().empty()

    def _replay(
        self, frame: Frame, state: State, audit: Audit, *, keep_sample: bool = False
    ) -> tuple[Tree, State]:
        """Fill a move's slots from its input. Gives its value and its output."""
        move = frame.move
        with frame.refilling():
            state = frame.leaves(state, move.inputs(state) + move.targets(state))
            update, value, _ = move.apply(protected(move, state))
        self._vouch(frame, audit, value, state, update.state)
        if not keep_sample:
            frame.drop_sample()
        return value, bare(update.state)

    def _redo(
        self, frames: Sequence[Frame], state: State, audit: Audit, *, fill: bool
    ) -> State:
        """Replay moves from the first one's input, and return the last one's output."""
        for frame in frames:
            state = self._replay(frame, state, audit)[1]
            if fill:
                self._filled.append(frame)
            else:
                frame.empty()
        return state

    def _vouch(
        self, frame: Frame, audit: Audit, value: Tree, before: State, after: State
    ) -> None:
        """Have a replay compared with the forward."""
        if not frame.references:
            return
        sketches = self._measure(sketch, frame, value, before, after)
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

    def _measure(
        self,
        how: Callable[..., Tensor],
        frame: Frame,
        value: Tree,
        before: State,
        after: State,
    ) -> list[Tensor]:
        """`how`, for each array that vouches for a run of the frame's move."""
        state = after if self.rebuilt == "by recomputation" else before
        indices = frame.move.watched(self.rebuilt, state)
        with self._setting.ambience.without_autocast():
            seen = witnesses("torch", value, state, indices)
            seen += frame.sample(constants=self.rebuilt != "by inversion")
            self._dtypes.update(x.dtype for x in seen)
            return [how("torch", x) for x in seen]


@_private.never_compiled
def _on_arrival(
    reference: weakref.ref[Frame], taints: list[Tensor], cotangent: Any
) -> Any:
    """Replay a move as its cotangent arrives, and spoil that if the replay drifted."""
    if cotangent is None:
        return None
    poison: Tensor | None = None
    home = None
    # Asking may move the frame to another home.
    while (frame := reference()) and frame.home() not in (None, home):
        home = frame.home()
        poison = home.poison(frame.index) if home else None
    for factor in taints if poison is None else [*taints, poison]:
        cotangent = cotangent * factor.to(cotangent)
    return cotangent


def protected(move: Move, state: State) -> State:
    """What to hand to `move`. A layer may write its input, so it gets a copy."""
    return each(torch.clone, state) if isinstance(move, Apply) else state
