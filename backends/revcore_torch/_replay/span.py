"""A span's runner: it refills and checks its steps' residuals when they are asked for.

Nothing here assumes an order. A backward may start at any step, skip those that saved
nothing, stop early, or be followed by another.
"""

import abc
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.grid import read
from revcore._numerics.guard import guarded_arrays, scale_of
from revcore._program.steps import BoundLayer, BoundStep, Update

from .. import _arrays, _private
from .._arrays import can_read, flatten
from .checkpoint import detached
from .frame import Diverged, Frame, Residual
from .guard import PendingChecks, SpanGuard, checked_later, errors
from .options import CallOptions
from .sample import sample


class SpanRunner(abc.ABC):
    """Steps whose residuals are refilled from kept states."""

    samples_constants = True
    _record = staticmethod(Frame.record)

    def __init__(self, options: CallOptions) -> None:
        self.options, self.settings = options, options.settings  # Of the next step.
        self._guard = SpanGuard(options.guard, options.settings)
        self._on_drift = options.guard.on_drift
        guarded = self._on_drift != "ignore"
        self._sketch = self._guard.sketch if guarded else None
        self._project = self._guard.project if guarded else None
        self._frames: list[Frame] = []
        self._filled: list[Frame] = []
        self._lock = threading.RLock()
        self._nan_factor: Tensor | None = None
        self._nan_factors: list[Tensor] = []  # Hooks hold these after the runner dies.

    def begin(self, state: Streams) -> None:  # noqa: B027
        """The first step is about to take `state`."""

    def apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
        """Run the next step of the forward. `options.tracker` must be listening."""
        frame = Frame()
        update, value, aux, part = self._record(frame, step, state, self, self._sketch)
        self.adopt(frame, state, value, update, part)
        # A hook that steps a weight may fire before any residual is read, as a bias's does.
        if self._on_drift == "nan" or frame.context.modules.has_stepping_hooks:
            outputs = list(map(read, update.state)) if value is None else value
            for x in flatten((outputs, aux))[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(
                        partial(_on_arrival, weakref.ref(frame), self._nan_factors)
                    )
        return update, value, aux

    def adopt(
        self,
        frame: Frame,
        before: Streams,
        value: Tree,
        update: Update,
        part: Tensor | None,
    ) -> None:
        """Take charge of a step that has just run, given a sample of its residuals."""
        frame.belong_to(self, len(self._frames))
        self._frames.append(frame)
        if self._sketch is not None:
            sketches = self._sketches(self._sketch, frame.step, before, value, update)
            if part is not None:
                self._guard.dtypes.add(part.dtype)
            if sketches or part is not None:
                frame.sketches = self.options.table.add(sketches, part)
                self.options.table = frame.sketches[0]

    def finish(self, state: Streams) -> None:
        """The forward has reached `state`, which may be the span's last."""
        if self._sketch is None:
            return
        last = self._frames[-1]
        if type(last.step) is BoundLayer:  # Its sketches describe the state already.
            (table, index), count = last.sketches, len(state)
            self._guard.last_rows = lambda: table.rows(index)[:count]
        else:
            self._guard.scale = scale_of(_arrays, state)

    def fetch(self, residual: Residual) -> Tensor | None:
        """The residual's tensor, or `None` if it now has another runner."""
        with self._lock:
            if residual.tensor is None and residual.remake is None:
                checked_later(self._refill, residual.index)
            if residual.remake is not None:
                residual.tensor, residual.remake = residual.remake(), None
                residual.version = _private.version(residual.tensor)
            tensor: Tensor = residual.tensor
            # A graph that is retained would hold every residual full. One that is not
            # drops each with its node.
            if _private.graph_is_retained():
                residual.tensor = None
            return tensor

    def nan_factor(self, index: int) -> Tensor | None:
        """NaN if step `index`, or one that the backward has passed, drifted; else 1."""
        with self._lock:
            if self._frames[index] not in self._filled:
                checked_later(self._refill, index)
            return self._nan_factor

    def release(self) -> None:
        """Free what only the backward that has just ended needed."""
        with self._lock:
            self._empty()
            self._nan_factor = None

    @abc.abstractmethod
    def _fill(self, pending: PendingChecks, index: int) -> None:
        """Fill the residuals of step `index`."""

    def _refill(self, pending: PendingChecks, index: int) -> None:
        pending.runners.add(weakref.ref(self))
        try:
            self._fill(pending, index)
        except Diverged as diverged:
            self._give_up(pending, self._frames[index], diverged)

    def _give_up(
        self, pending: PendingChecks, frame: Frame, diverged: Diverged
    ) -> None:
        on_drift, span = self._on_drift, self._guard
        if span.guard.observer is not None:
            span.guard.observer(frame.step.label, torch.inf, span.tolerance)
            on_drift = "nan"
        # A router fed with NaN may take any path, and loss scaling must still go on.
        if on_drift == "nan" or (
            on_drift == "raise"
            and can_read(span.scale)
            and not span.scale[0].isfinite()
        ):
            self._nan_factor = span.scale[0] * torch.nan
            frame.fill_with_nan()
            self._filled.append(frame)
            return
        pending.verify()  # An earlier drift would be the cause.
        raise diverged.error from None

    def _empty(self) -> None:
        while self._filled:
            self._filled.pop().empty()

    def _replay(
        self, pending: PendingChecks, frame: Frame, state: Streams
    ) -> tuple[Update, Tree, list[Tensor]]:
        """Fill a step's residuals from its input. Gives its update, its value and those."""
        step = frame.step

        def again() -> tuple[Update, Tree, Tree]:
            given = frame.as_it_looked(
                state, step.inputs(state) + step.targets(state), self.options.anchor
            )
            return step.apply(protected(step, given), self._project)

        (update, value, _), saved = frame.refill(again)
        self._check(pending, frame, state, value, update, saved)
        return update, value, saved

    def _redo(
        self, pending: PendingChecks, frame: Frame, state: Streams, *, fill: bool
    ) -> Streams:
        """Replay a step from the state before it, and return the state after it."""
        after = detached(self._replay(pending, frame, frame.entered(state))[0].state)
        if fill:
            self._filled.append(frame)
        else:
            frame.empty()
        return frame.left(after)

    def _check(
        self,
        pending: PendingChecks,
        frame: Frame,
        before: Streams,
        value: Tree,
        update: Update,
        saved: Sequence[Tensor],
    ) -> None:
        """Have a replay compared with the forward."""
        if frame.sketches is None:
            return
        span, step = self._guard, frame.step
        replayed = self._sketches(span.project, step, before, value, update)
        pair = (
            span,
            step.label,
            frame.sketches,
            replayed,
            sample(frame.picks, saved, self.samples_constants),
        )
        if self._on_drift == "raise":
            pending.add(pair)
        else:
            factor = torch.where(
                errors([pair])[0].max() > span.tolerance, torch.nan, 1.0
            )
            self._nan_factor = (
                factor
                if self._nan_factor is None
                else self._nan_factor.to(factor.device) * factor
            )

    def _sketches(
        self,
        sketch: Function,
        step: BoundStep,
        before: Streams,
        value: Tree,
        update: Update,
    ) -> Any:
        """Of the branch's value and of the guarded streams."""
        rebuilt, made = self._guard.rebuilt, update.sketches
        if made and rebuilt != "by inversion":
            return made  # An addition's stream follows from them.
        state = update.state if rebuilt == "by recomputation" else before
        arrays = guarded_arrays(
            _arrays,
            None if made else value,
            state,
            step.guarded_streams(rebuilt, state),
        )
        return [*made, *(sketch(x.detach()) for x in arrays)]


@_private.never_compiled
def _on_arrival(
    reference: weakref.ref[Frame], nan_factors: list[Tensor], cotangent: Any
) -> Any:
    """Replay a step as its cotangent arrives, and spoil that if the replay drifted."""
    if cotangent is None:
        return None
    nan_factor: Tensor | None = None
    runner: Any = None
    # A profiler hands its frames to the planned spans when it is first asked, so ask
    # until the owner stops changing.
    while (
        (frame := reference()) and frame.runner and frame.runner() not in (None, runner)
    ):
        runner = frame.runner()
        nan_factor = runner.nan_factor(frame.index) if runner else None
    for factor in nan_factors if nan_factor is None else [*nan_factors, nan_factor]:
        cotangent = cotangent * factor.to(cotangent)
    return cotangent


def protected(step: BoundStep, state: Streams) -> Streams:
    """What to hand to `step`. A layer may write its input, so it gets a copy."""
    return state.map(torch.clone) if type(step) is BoundLayer else state
