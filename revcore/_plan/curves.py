"""Bytes against the events of a measured step."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._engine import Allocation, Ledger

Curve: TypeAlias = NDArray[np.int64]
"""The bytes that are alive after each event."""


def curve_of(ledger: Ledger, allocations: Iterable[Allocation]) -> Curve:
    """The curve of some of the ledger's allocations."""
    changes = np.zeros(len(ledger.times) + 1, np.int64)
    for one in allocations:
        changes[one.start] += one.nbytes
        changes[one.stop] -= one.nbytes
    return np.cumsum(changes[:-1])


def curve_where(ledger: Ledger, holds: Callable[[Allocation], object]) -> Curve:
    """The curve of those allocations for which a condition `holds`."""
    return curve_of(ledger, filter(holds, ledger.allocations))


def outline(curve: Curve, parts: int) -> list[int]:
    """The events at which each of so many `parts` of a curve is lowest and highest."""
    length = -(-len(curve) // parts)
    events = {0, len(curve) - 1}
    for start in range(0, len(curve), length):
        part = curve[start : start + length]
        events |= {start + int(part.argmin()), start + int(part.argmax())}
    return sorted(events)
