"""What one backward pass must check and free when it ends.

Sketches stay on the device until then, so the guard waits for it once per backward.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from revcore._base.errors import Label
from revcore._numerics.checks import DeferredCheck
from revcore._numerics.guard import Guard, Rebuilt, drift

from .. import _arrays, _private
from .._arrays import can_read


class SketchPair(NamedTuple):
    """The forward's and the replay's sketch of one array, to be compared later."""

    guard: Guard
    label: Label
    rebuilt: Rebuilt
    tolerance: float
    kept: Tensor
    replayed: Tensor
    scale: Tensor


@final
class PendingChecks:
    """The sketches to compare and the spans to free, at the end of one backward pass."""

    def __init__(self) -> None:
        self.pairs: list[SketchPair] = []
        self.spans: weakref.WeakSet[Any] = weakref.WeakSet()

    def close(self) -> None:
        for span in list(self.spans):
            span.release()
        self.verify()

    def verify(self) -> None:
        """Raise for the first pair that differs: it is the cause of the later ones."""
        pairs, self.pairs = self.pairs, []
        if not pairs or not can_read(pairs[0].kept):
            return
        for pair, error in zip(pairs, errors(pairs).tolist(), strict=True):
            pair.guard.judge(pair.label, pair.rebuilt, error, pair.tolerance)


# By backward. The engine's callback owns each, so a backward that fails drops its own.
_PENDING: weakref.WeakValueDictionary[int, PendingChecks] = (
    weakref.WeakValueDictionary()
)


@contextlib.contextmanager
def pending_checks() -> Iterator[PendingChecks]:
    """The checks of the running backward; outside one, of this block."""
    task, pending = _private.backward_id(), PendingChecks()
    if task is None:
        yield pending
        pending.close()
        return
    if (running := _PENDING.setdefault(task, pending)) is pending:
        _private.after_backward(pending.close)
    yield running


def errors(pairs: Sequence[SketchPair]) -> Tensor:
    """Each pair's relative error."""
    device = pairs[0].kept.device
    columns = zip(*((c.kept, c.replayed, c.scale) for c in pairs), strict=True)
    stacked = (torch.stack([x.to(device) for x in column]) for column in columns)
    error: Tensor = drift(_arrays, *stacked)
    return error


def report_checks(checks: Sequence[DeferredCheck], *, may_wait: bool) -> None:
    """Fetch the checks, all at once, and report those that are off."""
    if not checks or not can_read(first := checks[0].violation):
        return
    if may_wait or first.is_cpu:
        values = torch.stack([check.violation.to(first.device) for check in checks])
        for check, violation in zip(checks, values.tolist(), strict=True):
            if violation > 0:
                check.report(violation)
