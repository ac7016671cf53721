"""What one backward must check and free when it ends.

Sketches stay on the device until then, so the guard waits for it once per backward.
"""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from revcore._base.errors import Label
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.drift import evidence

from .. import _private
from .._arrays import can_read
from .sketches import BATCH, Comparison, SpanGuard, errors, weight


@final
class PendingChecks:
    """The sketches to compare and the runners to free, at the end of one backward."""

    def __init__(self) -> None:
        self.runners: set[weakref.ref[Any]] = set()
        self._waiting: list[Comparison] = []
        self._weight = 0
        self._errors: list[Tensor] = []
        self._about: list[tuple[SpanGuard, Label, int, int]] = []
        self._lock = threading.Lock()  # Each device has a thread of its own.

    def add(self, comparison: Comparison) -> None:
        with self._lock:
            self._waiting.append(comparison)
            self._weight += weight(comparison.samples)
            if self._weight >= BATCH:
                self._compare()

    @_private.never_traced
    def close(self) -> None:
        for runner in filter(None, map(operator.call, list(self.runners))):
            runner.release()
        if _private.in_func_transform():
            _private.untransformed(self.verify)
        else:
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
            for _, label, constants, count in group:
                own = list(itertools.islice(values, count))
                error = max(evidence(own, constants, exact=True) if constants else own)
                span.guard.judge(label, error, tolerance)

    def _compare(self) -> None:
        if waiting := self._waiting:
            self._waiting, self._weight = [], 0
            found, counts = errors(waiting)
            self._errors.append(found)
            self._about += [
                (one.span, one.label, one.constants, count)
                for one, count in zip(waiting, counts, strict=True)
            ]


# By backward. The engine's callback owns each, so a backward that fails drops its own.
_PENDING: weakref.WeakValueDictionary[int, PendingChecks] = (
    weakref.WeakValueDictionary()
)


def checked_later(fn: Callable[..., object], *args: Any) -> None:
    """`fn(pending, *args)` with autograd off, where the running backward will check.

    Outside a backward, the checks are made at once.
    """
    if _private.in_func_transform():  # As under a `vmap` of `autograd.grad`.
        _private.untransformed(checked_later, fn, *args)
        return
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
