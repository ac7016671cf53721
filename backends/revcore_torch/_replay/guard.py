"""The guard's records on Torch, and what one backward must check and free when it ends.

Sketches stay on the device until then, so the guard waits for it once per backward.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, cast, final

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from revcore._base.errors import Label
from revcore._base.state import Spec
from revcore._base.types import Function
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.guard import Guard, Rebuilt, diverged
from revcore._numerics.sketch import (
    Sketch,
    drift,
    forward_sketch,
    projections,
    size_in,
    sketch_rows,
    sketcher,
)

from .. import _arrays, _private
from .._arrays import can_read
from .._context.settings import Settings
from .._fused import as_sketch, kernels_for

# A small tensor takes 500 bytes of the host's memory, and an operation on it is all
# overhead. So steps wait in a batch, until their samples have about this many elements.
_BATCH = 768


def _weight(sample: Tensor | None) -> int:
    """What a step counts for in a batch."""
    return 16 if sample is None else 16 + sample.numel()


@final
class SketchTable:
    """The forward's sketches of some steps. It takes no more once it is full, or read.

    A step has a row for each guarded array, and one for its sample. Operations on small
    tensors cost least in a batch, so the samples are sketched here, all at once.
    """

    __slots__ = ("_ends", "_loose", "_rows", "_weight")

    def __init__(self) -> None:
        self._loose: list[tuple[list[Sketch], Tensor | None]] | None = []
        self._weight = 0

    def add(self, sketches: list[Sketch], sample: Tensor | None) -> "Entry":
        table, loose = self, self._loose
        if loose is None or self._weight >= _BATCH:
            self.gather()
            table = SketchTable()
            loose = table._loose = []
        loose.append((sketches, sample))
        table._weight += _weight(sample)
        return table, len(loose) - 1

    def rows(self, index: int) -> Tensor:
        """Those of one step. Each has a sketch's projections, and then its norm."""
        self.gather()
        return self._rows[self._ends[index] : self._ends[index + 1]]

    def gather(self) -> None:
        """Sketch the samples, and put all in one tensor."""
        if loose := self._loose:
            sampled = iter(
                zip(*map(torch.unbind, _sketched([x for _, x in loose])), strict=True)
            )
            steps = [own if x is None else [*own, next(sampled)] for own, x in loose]
            projected, norms = map(_stacked, zip(*itertools.chain(*steps), strict=True))
            self._ends = list(itertools.accumulate(map(len, steps), initial=0))
            self._rows = torch.cat(
                [projected, norms[:, None].to(projected.device)], dim=1
            )
        self._loose = None


Entry: TypeAlias = tuple[SketchTable, int]
"""Where the forward's sketches of one step are."""


def _sketched(samples: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """A `Sketch` of the samples that there are, or nothing."""
    if not (found := [x for x in samples if x is not None]):
        return ()
    widest = functools.reduce(torch.promote_types, {x.dtype for x in found})
    rows = pad_sequence(
        [x.to(found[0].device, widest) for x in found], batch_first=True
    )
    return sketch_rows(_arrays, rows)


@final
class SpanGuard:
    """How the replays of one span are judged. It outlives the span's runner."""

    last_rows: Callable[[], Tensor]

    def __init__(self, guard: Guard, settings: Settings) -> None:
        self.guard = guard
        self.rebuilt: Rebuilt = "by recomputation"
        self._sketchers: dict[Any, Function | None] = {}
        self.dtypes = set(settings.autocast.dtypes.values())

    def sketch(self, x: Tensor, sums: Tensor | None = None) -> Sketch:
        """Of a detached array, or from the `sums` that a kernel has made of it."""
        if x.is_cuda and (kernels := kernels_for(x)):
            self.dtypes.add(x.dtype)
            return as_sketch(kernels.sums(x) if sums is None else sums)
        if (project := self._sketchers.get((x.shape, x.dtype, x.device))) is None:
            return forward_sketch(_arrays, self._meet(x))
        return Sketch(project(x), _arrays.norm(x))

    def project(self, x: Tensor, sums: Tensor | None = None) -> Tensor:
        """The projections of `sketch`."""
        if x.is_cuda and (kernels := kernels_for(x)):
            return (kernels.sums(x) if sums is None else sums)[:-1]
        project = self._sketchers.get((x.shape, x.dtype, x.device))
        return cast(Tensor, project(x) if project else projections(_arrays, x))

    def _meet(self, x: Tensor) -> Tensor:
        self.dtypes.add(x.dtype)
        self._sketchers[x.shape, x.dtype, x.device] = sketcher(_arrays, x)
        return x

    @cached_property
    def scale(self) -> Tensor:
        """The span's `scale_of`. Set it, or `last_rows`, the last state's sketches."""
        size = size_in(_arrays, _unpacked(self.last_rows())).max()
        return torch.stack([size, torch.zeros_like(size)])

    @property
    def tolerance(self) -> float:
        return self.guard.limit(
            _arrays, self.rebuilt, [Spec((), dtype) for dtype in self.dtypes]
        )


SketchPair: TypeAlias = tuple[SpanGuard, Label, Entry, list[Tensor], Tensor | None]
"""One step: its forward's sketches, and its replay's projections and sample."""


def errors(pairs: Sequence[SketchPair]) -> tuple[Tensor, list[int]]:
    """The relative error of each row of the pairs, and how many rows each pair has."""
    spans, labels, entries, projected, samples = zip(*pairs, strict=True)
    sampled = iter(sketches[0] if (sketches := _sketched(samples)) else ())
    steps = [
        own if x is None else [*own, next(sampled)]
        for own, x in zip(projected, samples, strict=True)
    ]
    rows, counts = (
        [table.rows(index) for table, index in entries],
        list(map(len, steps)),
    )
    for label, own, count in zip(labels, rows, counts, strict=True):
        if len(own) != count:
            raise diverged(label, "gave another number of arrays")
    replayed = _stacked(list(itertools.chain(*steps)))
    kept = torch.cat([own.to(replayed.device) for own in rows])
    scales = _stacked(
        [
            span.scale
            for span, count in zip(spans, counts, strict=True)
            for _ in range(count)
        ]
    )
    return drift(_arrays, _unpacked(kept), replayed, scales.to(kept.device)), counts


def _unpacked(rows: Tensor) -> Sketch:
    return Sketch(rows[:, :-1], rows[:, -1])


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    if len(set(map(_arrays.device_of, tensors))) > 1:
        tensors = [x.to(tensors[0].device) for x in tensors]
    return torch.stack(list(tensors))


@final
class PendingChecks:
    """The sketches to compare and the runners to free, at the end of one backward."""

    def __init__(self) -> None:
        self.runners: set[weakref.ref[Any]] = set()
        self._pairs: list[SketchPair] = []
        self._weight = 0
        self._errors: list[Tensor] = []
        self._about: list[tuple[SpanGuard, Label, int]] = []
        self._lock = threading.Lock()  # Each device has a thread of its own.

    def add(self, pair: SketchPair) -> None:
        with self._lock:
            self._pairs.append(pair)
            self._weight += _weight(pair[-1])
            if self._weight >= _BATCH:
                self._compare()

    @_private.never_traced
    def close(self) -> None:
        for runner in filter(None, map(operator.call, list(self.runners))):
            runner.release()
        self.verify()

    def verify(self) -> None:
        """Raise for the first replay that differs: it is the cause of the later ones."""
        with self._lock:
            self._compare()
            found, about, self._errors, self._about = self._errors, self._about, [], []
        if not found or not can_read(found[0]):
            return
        values = iter(torch.cat([x.to(found[0].device) for x in found]).tolist())
        for span, group in itertools.groupby(about, operator.itemgetter(0)):
            tolerance = span.tolerance
            for _, label, count in group:
                error = max(itertools.islice(values, count))
                span.guard.judge(label, span.rebuilt, error, tolerance)

    def _compare(self) -> None:
        if pairs := self._pairs:
            self._pairs, self._weight = [], 0
            found, counts = errors(pairs)
            self._errors.append(found)
            self._about += [(p[0], p[1], n) for p, n in zip(pairs, counts, strict=True)]


# By backward. The engine's callback owns each, so a backward that fails drops its own.
_PENDING: weakref.WeakValueDictionary[int, PendingChecks] = (
    weakref.WeakValueDictionary()
)


def checked_later(fn: Callable[..., object], *args: Any) -> None:
    """`fn(pending, *args)` with autograd off, where the running backward will check.

    Outside a backward, the checks are made at once.
    """
    task, grad_enabled = _private.backward_id(), torch.is_grad_enabled()
    if task is None:
        pending = PendingChecks()
    elif (known := _PENDING.get(task)) is not None:
        pending = known
    elif (pending := _PENDING.setdefault(task, new := PendingChecks())) is new:
        _private.after_backward(pending.close)
    try:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                fn(pending, *args)
        else:
            _private.set_grad_enabled(False)
            fn(pending, *args)
    finally:
        _private.set_grad_enabled(grad_enabled)
    if task is None:
        pending.verify()


def report_checks(checks: Sequence[DeferredCheck], *, may_wait: bool) -> None:
    """Fetch the checks, all at once, and report those that are off."""
    if not checks or not can_read(first := checks[0].violation):
        return
    if may_wait or first.is_cpu:
        values = torch.stack([check.violation.to(first.device) for check in checks])
        for check, violation in zip(checks, values.tolist(), strict=True):
            if violation > 0:
                check.report(violation)
