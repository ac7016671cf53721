"""Where a `HostRule`'s residuals wait for their backward."""

import secrets
import threading
from typing import Any, final

import numpy as np

from .._base.pickles import stored_as
from .._base.state import Spec

TICKET = Spec((3,), np.dtype("int32"))
"""What a compiled program carries in place of the residuals."""

FINGERPRINT = Spec((2,), np.dtype("float32"))
"""A weighted mean of a forward's outputs, and their size."""


@final
class ResidualCache:
    """Residuals by ticket. When it is full, the oldest go.

    Tickets are random, so that one from another cache or process finds nothing.
    """

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._items: dict[bytes, Any] = {}
        self._lock = threading.Lock()  # XLA calls back from any thread.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Shelf, (self._capacity,)

    def put(self, residuals: Any) -> Any:
        """Keep `residuals`, and give their ticket."""
        key = secrets.token_bytes(12)
        with self._lock:
            self._items[key] = residuals
            if self._capacity is not None and len(self._items) > self._capacity:
                del self._items[next(iter(self._items))]
        return np.frombuffer(key, TICKET.dtype)

    def get(self, ticket: Any) -> Any:
        """The residuals, which stay for another backward."""
        return self._items[ticket.tobytes()]

    def take(self, ticket: Any) -> list[Any]:
        """Remove the residuals, and give them in a list, which is empty on a miss."""
        with self._lock:
            key = ticket.tobytes()
            return [self._items.pop(key)] if key in self._items else []


def fingerprint(outputs: list[Any]) -> Any:
    """Two numbers by which to notice that a forward did not repeat itself."""
    mean = size = 0.0
    with np.errstate(all="ignore"):
        for y in outputs:
            flat = (y.real + y.imag if y.dtype.kind == "c" else y).ravel()
            sample = flat[:: flat.size // 4096 + 1].astype("float64")
            mean += sample @ np.cos(np.arange(sample.size))
            size += np.linalg.norm(sample)
        return np.array([mean, size], FINGERPRINT.dtype)


def differ(first: Any, second: Any) -> bool:
    """Whether two fingerprints are further apart than rounding explains."""
    with np.errstate(all="ignore"):
        return bool((np.abs(first - second) > 1e-3 * first[1]).any())


@stored_as("revcore._host_rule_shelf")
def Shelf(capacity: int | None) -> ResidualCache:
    """How pickles make a `ResidualCache`."""
    return ResidualCache(capacity)
