"""A span: steps whose residuals are refilled, and checked, when the backward asks for them.

Nothing here assumes an order. A backward may start at any step, skip those that saved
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
    forward_sketch,
    guarded_arrays,
    largest,
    sketch,
    state_norm,
)
from revcore._offload.destination import Destination
from revcore._program.steps import BoundCoupling, BoundLayer, BoundStep, Update

from .. import _arrays, _private
from .._arrays import can_read, flatten, without_autocast
from .._context.settings import Settings
from .._offload.store import OffloadStore
from .checkpoint import SavedState, detached
from .frame import Diverged, Frame, Residual
from .guard import PendingChecks, SketchPair, errors, pending_checks


class CallOptions(NamedTuple):
    """What the spans of one forward share."""

    guard: Guard
    settings: Settings
    destination: Destination | None
    store: OffloadStore | None

    def frees(self, device: torch.device) -> bool:
        """Whether a kept state leaves the memory of `device`."""
        to = self.destination
        return to is not None and (to.folder is not None or device.type != "cpu")

    def keep(self, state: State) -> SavedState:
        hooks = self.store.hooks() if self.store else contextlib.nullcontext()
        with hooks, torch.enable_grad():
            return SavedState(state)


class SpanRunner(abc.ABC):
    """Steps whose residuals are refilled from kept states."""

    rebuilt: Rebuilt = "by recomputation"

    def __init__(self, options: CallOptions) -> None:
        self._options, self._guard = options, options.guard
        self.settings = options.settings  # Of the next step.
        self._frames: list[Frame] = []
        self._filled: list[Frame] = []
        self._lock = threading.RLock()
        self._nan_factor: Tensor | None = None
        self._nan_factors: list[Tensor] = []  # Hooks hold these after the span dies.
        self._dtypes = set(options.settings.autocast.dtypes.values())

    def apply(self, step: BoundStep, state: State) -> tuple[Update, Tree, Tree]:
        """Run the next step of the forward."""
        frame = Frame(step, self.settings, state)
        frame.guarded = self._guard.on_drift != "ignore"
        update, value, aux = self._record(frame, state)
        self.adopt(frame, value, state, update.state)
        # A hook that steps a weight may fire before any residual is read, as a bias's does.
        if self._guard.on_drift == "nan" or frame.has_stepping_hooks():
            outputs = each(read, update.state) if value is None else value
            for x in flatten((outputs, aux))[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(
                        partial(_on_arrival, weakref.ref(frame), self._nan_factors)
                    )
        return update, value, aux

    def adopt(self, frame: Frame, value: Tree, before: State, after: State) -> None:
        """Take charge of a step that has just run."""
        frame.belong_to(self, len(self._frames))
        self._frames.append(frame)
        if self._guard.on_drift != "ignore":
            frame.sketches = self._measure(forward_sketch, frame, value, before, after)
        frame.drop_sample()

    def finish(self, state: State) -> None:
        """The forward has reached `state`, which may be the span's last."""
        if self._guard.on_drift != "ignore":
            self._scale = self._state_norm(state)
            self._tolerance = self._guard.limit(_arrays, self.rebuilt, self._dtypes)

    def fetch(self, residual: Residual) -> Tensor | None:
        with self._lock:
            if residual.tensor is None and residual.remake is None:
                self._refill(residual.index)
            if residual.remake is not None:
                residual.tensor, residual.remake = residual.remake(), None
                residual.version = _private.version(residual.tensor)
            tensor = residual.tensor
            assert tensor is not None
            # A graph that is retained would hold every residual full. One that is not drops
            # each residual with its node.
            if _private.graph_is_retained():
                residual.tensor = None
            return tensor

    def nan_factor(self, index: int) -> Tensor | None:
        with self._lock:
            if self._frames[index] not in self._filled:
                self._refill(index)
            return self._nan_factor

    def release(self) -> None:
        with self._lock:
            self._empty()
            self._nan_factor = None

    @abc.abstractmethod
    def _fill(self, index: int, pending: PendingChecks) -> None:
        """Fill the residuals of step `index`."""

    def _record(self, frame: Frame, state: State) -> tuple[Update, Tree, Tree]:
        return frame.record(state)

    def _state_norm(self, state: State) -> Tensor:
        # The last step's sketches describe it already, unless that is a coupling.
        last = self._frames[-1]
        with without_autocast(last.settings.device):
            if self.rebuilt == "by recomputation" and not isinstance(
                last.step, BoundCoupling
            ):
                return cast(Tensor, largest(_arrays, last.sketches))
            return cast(Tensor, state_norm(_arrays, state))

    def _refill(self, index: int) -> None:
        with pending_checks() as pending, torch.inference_mode(False), torch.no_grad():
            pending.spans.add(self)
            try:
                self._fill(index, pending)
            except Diverged as diverged:
                self._give_up(index, pending, diverged)
            if _private.backward_id() is None:
                pending.spans.clear()  # The caller has yet to read the residual.

    def _give_up(self, index: int, pending: PendingChecks, diverged: Diverged) -> None:
        on_drift, frame = self._guard.on_drift, self._frames[index]
        if self._guard.observer is not None:
            self._guard.observer(frame.step.label, torch.inf, self._tolerance)
            on_drift = "nan"
        # A router fed with NaN may take any path, and loss scaling must still go on.
        if on_drift == "nan" or (
            on_drift == "raise" and can_read(self._scale) and not self._scale.isfinite()
        ):
            self._nan_factor = self._scale * torch.nan
            frame.fill_with_nan()
            self._filled.append(frame)
            return
        pending.verify()  # An earlier drift would be the cause.
        raise diverged.error from None

    def _empty(self) -> None:
        while self._filled:
            self._filled.pop().empty()

    def _replay(
        self,
        frame: Frame,
        state: State,
        pending: PendingChecks,
        *,
        keep_sample: bool = False,
    ) -> tuple[Tree, State]:
        """Fill a step's residuals from its input. Gives its value and its output."""
        step = frame.step
        with frame.refilling():
            state = frame.leaves(state, step.inputs(state) + step.targets(state))
            update, value, _ = step.apply(protected(step, state))
        self._check_replay(frame, pending, value, state, update.state)
        if not keep_sample:
            frame.drop_sample()
        return value, detached(update.state)

    def _redo(
        self,
        frames: Sequence[Frame],
        state: State,
        pending: PendingChecks,
        *,
        fill: bool,
    ) -> State:
        """Replay steps from the first one's input, and return the last one's output."""
        for frame in frames:
            state = frame.left(self._replay(frame, frame.entered(state), pending)[1])
            if fill:
                self._filled.append(frame)
            else:
                frame.empty()
        return state

    def _check_replay(
        self,
        frame: Frame,
        pending: PendingChecks,
        value: Tree,
        before: State,
        after: State,
    ) -> None:
        """Have a replay compared with the forward."""
        if not frame.sketches:
            return
        replayed = self._measure(sketch, frame, value, before, after)
        about = self._guard, frame.step.label, self.rebuilt, self._tolerance
        pairs = [
            SketchPair(*about, kept, new, self._scale)
            for kept, new in zip(frame.sketches, replayed, strict=True)
        ]
        if self._guard.on_drift == "raise":
            pending.pairs += pairs
        else:
            factor = torch.where(errors(pairs).max() > self._tolerance, torch.nan, 1.0)
            self._nan_factor = (
                factor if self._nan_factor is None else self._nan_factor * factor
            )

    def _measure(
        self,
        how: Callable[..., Tensor],
        frame: Frame,
        value: Tree,
        before: State,
        after: State,
    ) -> list[Tensor]:
        """Sketch the value, the guarded streams and a sample of the residuals."""
        state = after if self.rebuilt == "by recomputation" else before
        indices = frame.step.guarded_streams(self.rebuilt, state)
        with without_autocast(frame.settings.device):
            seen = guarded_arrays(_arrays, value, state, indices)
            seen += frame.sample(constants=self.rebuilt != "by inversion")
            self._dtypes.update(x.dtype for x in seen)
            return [how(_arrays, x) for x in seen]


@_private.never_compiled
def _on_arrival(
    reference: weakref.ref[Frame], nan_factors: list[Tensor], cotangent: Any
) -> Any:
    """Replay a step as its cotangent arrives, and spoil that if the replay drifted."""
    if cotangent is None:
        return None
    nan_factor: Tensor | None = None
    span = None
    # A profiler hands its frames to the planned spans when it is first asked, so ask
    # until the owner stops changing.
    while (frame := reference()) and frame.span and frame.span() not in (None, span):
        span = frame.span()
        nan_factor = span.nan_factor(frame.index) if span else None
    for factor in nan_factors if nan_factor is None else [*nan_factors, nan_factor]:
        cotangent = cotangent * factor.to(cotangent)
    return cotangent


def protected(step: BoundStep, state: State) -> State:
    """What to hand to `step`. A layer may write its input, so it gets a copy."""
    return each(torch.clone, state) if isinstance(step, BoundLayer) else state
