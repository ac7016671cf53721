"""A span's runner: it refills and checks its steps' residuals when they are asked for.

Nothing here assumes an order. A backward may start at any step, skip those that saved
nothing, stop early, or be followed by another.
"""

import abc
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from revcore._base.callables import reachable
from revcore._base.state import Streams
from revcore._base.types import Function, Tree
from revcore._numerics.drift import evidence
from revcore._numerics.fingerprint import Precision
from revcore._numerics.grid import read
from revcore._offload.queue import SLACK
from revcore._program.spans import Span
from revcore._program.steps import BoundLayer, BoundStep, Update
from revcore._strategies.keeping import Keeping, Sizes

from .. import _private
from .._arrays import can_read, flatten
from .._budget.meter import state_bytes
from .._context.watch import Watch
from .checkpoint import detached
from .frame import Diverged, Frame, Residual
from .guard import PendingChecks, checked_later
from .options import CallOptions
from .sample import sample
from .sizes import Subject, count_residuals, measured, subject_of
from .sketches import Comparison, SpanGuard, errors, stacked


class SpanRunner(abc.ABC):
    """Steps whose residuals are refilled from kept states.

    Attributes:
        counts: Whether to count the next step's residuals by their storages.
        watching: The kind of `Watch` for the next step.
        keeping: What decides which states and residuals stay, if it has a choice. The other
            public attributes are those of `revcore._strategies.keeping.Chain`.
    """

    watching: Any = Watch
    length = planned = 0
    stays_whole = drifts = counts = False
    _trial: list[Tensor] | None = None  # The errors of a replay from a mere guess.

    def __init__(self, options: CallOptions, keeping: Keeping | None = None) -> None:
        self.keeping, self.may_retain = keeping, options.may_retain
        self.places: list[int] = []
        self.retained = deque[int]()
        self.sizes: list[Sizes] = []
        self.is_offloaded = options.frees(options.anchor.device)
        self.options, self.settings = options, options.settings  # Of the next step.
        self._guard = SpanGuard(options.guard)
        self._on_drift = options.guard.on_drift
        guarded = self._on_drift != "ignore"
        self._sketch = self._guard.sketch if guarded else None
        self._project = self._guard.project if guarded else None
        self._frames: list[Frame] = []
        self._filled: list[Frame] = []
        self._lock = threading.RLock()
        self._nan_factor: Tensor | None = None
        if keeping is not None:
            keeping.add(self)
        if options.runners is not None:
            options.runners.append(self)

    def apply(self, step: BoundStep, state: Streams) -> tuple[Update, Tree, Tree]:
        """Run the next step of the forward."""
        frame = Frame()
        if self.keeping is None:
            update, value, aux, samples = frame.record(step, state, self, self._sketch)
        else:
            update, value, aux, samples = self._sized(self.keeping, frame, step, state)
        self.adopt(frame, value, update, samples)
        # A hook that steps a weight may fire before any residual is read, as a bias's does.
        if self._on_drift == "nan" or frame.context.modules.has_stepping_hooks:
            outputs = list(map(read, update.state)) if value is None else value
            for x in flatten((outputs, aux))[0]:
                if isinstance(x, Tensor) and x.grad_fn is not None:
                    x.register_hook(partial(_on_arrival, weakref.ref(frame)))
        return update, value, aux

    def _sized(
        self, keeping: Keeping, frame: Frame, step: BoundStep, state: Streams
    ) -> tuple[Update, Tree, Tree, list[Tensor]]:
        """`frame.record`, which also finds its sizes, and may leave its residuals."""
        index, options = len(self._frames), self.options
        retains = (
            self.may_retain and self._may_retain(index) and keeping.retains(self, index)
        )
        record = partial(frame.record, step, state, self, self._sketch)
        if keeping.measures or options.runners is not None:
            subject = self._subject(step, state)
            result, sizes = measured(
                partial(record, True), frame, state, subject, keeping, options.sizes
            )
            copies = SLACK * 2 * sizes.state * self.is_offloaded
            sizes = sizes._replace(work=sizes.work + copies)
            if not retains:
                frame.empty()
        elif self.counts:
            result = record(True)
            given = list(map(read, state))
            sizes = Sizes(state_bytes(state), *count_residuals(frame, given, keeping))
            if not retains:
                frame.empty()
        else:
            result = record(retains)
            sizes = Sizes(state_bytes(state), frame.pattern.nbytes)
        self.sizes.append(sizes)
        if retains:
            self.retained.append(index)
        return result

    def _subject(self, step: BoundStep, state: Streams) -> Subject:
        return subject_of(step, state)

    def _may_retain(self, index: int) -> bool:
        return True

    def drop_state(self, index: int | None = None) -> bool:
        return False

    def drop_result(self, index: int | None = None) -> bool:
        return False

    @abc.abstractmethod
    def drop_residuals(self) -> None:
        """Empty those of one of the `retained` steps."""

    @abc.abstractmethod
    def spans(self) -> list[Span]:
        """What its backward will do, for `plan`."""

    def steps(self) -> list[BoundStep]:
        return [frame.step for frame in self._frames]

    def adopt(
        self, frame: Frame, value: Tree, update: Update, samples: list[Tensor]
    ) -> None:
        """Take charge of a step that has just run, given samples of its residuals."""
        frame.belong_to(self, len(self._frames))
        self._frames.append(frame)
        if self._sketch is None:
            return
        span, step = self._guard, frame.step
        sketches = self._sketches(self._sketch, step, value, update)
        noise = span.noise
        if (pattern := frame.pattern).eps > noise.eps or pattern.finest:
            noise.include(pattern.eps, pattern.finest)
        noise.depth = len(self._frames)
        noise.branches = value is not None or (noise.depth > 1 and noise.branches)
        if sketches or samples:
            frame.sketches = self.options.table.add(sketches, samples)
            self.options.table = frame.sketches[0]

    def finish(self, state: Streams) -> None:
        """The forward has reached `state`, which may be the span's last."""
        if self._sketch is None:
            return
        if type((frame := self._frames[-1]).step) is BoundLayer:
            self._guard.end_with(frame.sketches, len(state))
        else:
            last = stacked([self._guard.sketch(read(x).detach()) for x in state])
            self._guard.ends = lambda: last

    def fetch(self, residual: Residual) -> Tensor:
        """The residual's tensor."""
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
            retained = self.retained
            is_retained = bool(retained) and retained[0] <= index <= retained[-1]
            is_full = is_retained and not _private.graph_is_retained()
            if not is_full and self._frames[index] not in self._filled:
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
        except BaseException:  # An interrupt may have left a state half undone.
            self.release()
            raise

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
            and can_read(holes := span.ends().holes.sum())
            and holes > 0
        ):
            self._nan_factor = self.options.anchor.new_full((), torch.nan)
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

        def again() -> tuple[Update, Tree]:
            given = frame.as_it_looked(
                state, step.inputs(state) + step.targets(state), self.options.anchor
            )
            update, value, aux = step.apply(protected(step, given), self._project)
            return update if aux is None else update._replace(aux=aux), value

        update, value, saved = frame.refill(again)
        self._check(pending, frame, value, update, saved)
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
        value: Tree,
        update: Update,
        saved: Sequence[Tensor],
    ) -> None:
        """Have a replay compared with the forward."""
        if frame.sketches is None:
            return
        span, step, pattern = self._guard, frame.step, frame.pattern
        comparison = Comparison(
            span,
            step.label,
            frame.sketches,
            pattern.constants,
            self._sketches(span.project, step, value, update),
            sample(pattern.picks, saved),
        )
        self._judge(pending, comparison)

    def _judge(self, pending: PendingChecks, comparison: Comparison) -> None:
        if self._trial is not None:
            error, span = self._error(comparison, strict=True), self._guard
            if span.noise.finest:  # These arrays may be of any of the precisions.
                error = error * Precision(span.noise.eps, span.noise.finest).weight
            self._trial.append(error)
        elif self._on_drift == "raise":
            pending.add(comparison)
        else:
            self._spoil(self._error(comparison) > self._guard.tolerance)

    def _spoil(self, is_off: Tensor) -> None:
        """Make the gradients NaN from here on, if that is true."""
        factor = torch.where(is_off, torch.nan, 1.0)
        if self._nan_factor is not None:
            factor = self._nan_factor.to(factor.device) * factor
        self._nan_factor = factor

    def _error(self, comparison: Comparison, *, strict: bool = False) -> Tensor:
        found, _ = errors([comparison], strict=strict)
        if constants := comparison.constants:
            found = torch.stack(evidence(found.unbind(), constants, exact=not strict))
        return found.max()

    def _sketches(
        self,
        sketch: Function,
        step: BoundStep,
        value: Tree,
        update: Update,
    ) -> list[Any]:
        """Of the guarded streams, the branch's value, and all that it gives on the side."""
        made, state = update.sketches, update.state
        is_plain = update.aux is None and update.log_det is None
        if made and is_plain:
            return list(made)  # An addition's stream follows from them.
        streams = [read(state[i]) for i in step.guarded_streams(state)]
        others = [] if made else [x for x in flatten(value)[0] if isinstance(x, Tensor)]
        if not is_plain:
            others += _sides(update)
        return [
            *(sketch(x.detach()) for x in streams),
            *made,
            *(sketch(x.detach()) for x in others),
        ]


def _sides(update: Update) -> list[Tensor]:
    """The side outputs through which a gradient can come."""
    sides = [
        x
        for x in reachable(flatten(update.aux)[0], Tensor, opaque=callable)
        if x.grad_fn is not None and x.layout == torch.strided and not x.is_nested
    ]
    if (log_det := update.log_det) is not None and log_det.requires_grad:
        # It may be near zero by chance, so it counts for one at least.
        sides.append(pad(log_det.detach().flatten(), (0, 1), value=1.0))
    return sides


@_private.never_compiled
def _on_arrival(reference: weakref.ref[Frame], cotangent: Any) -> Any:
    """Replay a step as its cotangent arrives, and spoil that if the replay drifted."""
    frame = reference()
    if cotangent is None or frame is None or (runner := frame.runner()) is None:
        return cotangent
    factor = runner.nan_factor(frame.index)
    return cotangent if factor is None else cotangent * factor.to(cotangent)


def protected(step: BoundStep, state: Streams) -> Streams:
    """What to hand to `step`. A layer may write its input, so it gets a copy."""
    return state.map(torch.clone) if type(step) is BoundLayer else state
