"""What one backward pass must check and tidy when it ends.

Sketches stay on the device until then, so the guard waits for it once per backward.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, final

import torch
from torch import Tensor

from revcore._base.errors import Label
from revcore._numerics.guard import Guard, Rebuilt, drift
from revcore_torch import _private


class Claim(NamedTuple):
    """That one array of a replay is what the forward saw."""

    guard: Guard
    label: Label
    rebuilt: Rebuilt
    tolerance: float
    kept: Tensor
    replayed: Tensor
    scale: Tensor


class Tidy(Protocol):
    def tidy(self) -> None:
        """Free what only the backward that has just ended needed."""


@final
class Audit:
    """The claims and the spans of one backward pass."""

    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self.spans: weakref.WeakSet[Tidy] = weakref.WeakSet()

    def close(self) -> None:
        for span in list(self.spans):
            span.tidy()
        self.verify()

    def verify(self) -> None:
        """Raise for the first claim that is false. Those after it follow from it."""
        claims, self.claims = self.claims, []
        if not claims or not can_read(claims[0].kept):
            return
        for claim, error in zip(claims, errors(claims).tolist(), strict=True):
            claim.guard.judge(claim.label, claim.rebuilt, error, claim.tolerance)


# The engine's callback owns each audit, so that a backward that fails drops its own.
_AUDITS: weakref.WeakValueDictionary[int, Audit] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def auditing() -> Iterator[Audit]:
    """The audit of the running backward; outside one, an audit of this block."""
    task, audit = _private.backward_id(), Audit()
    if task is None:
        yield audit
        audit.close()
        return
    if (running := _AUDITS.setdefault(task, audit)) is audit:
        _private.after_backward(audit.close)
    yield running


def errors(claims: Sequence[Claim]) -> Tensor:
    """Each claim's relative error."""
    device = claims[0].kept.device
    columns = zip(*((c.kept, c.replayed, c.scale) for c in claims), strict=True)
    stacked = (torch.stack([x.to(device) for x in column]) for column in columns)
    error: Tensor = drift("torch", *stacked)
    return error


def can_read(x: Tensor) -> bool:
    """Whether the host may look at `x` now."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return _private.holds_data(x) and not _private.in_func_transform()
