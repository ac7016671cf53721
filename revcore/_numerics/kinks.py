"""Kinks: the places where a step's slope jumps, as that of `relu` does at zero.

An element that rests exactly on one may come back a rounding away from it, with another
slope. So both passes count how many elements lie on each side.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._base.backend import Backend
from .._base.types import Array
from .counting import Counting

Kink: TypeAlias = tuple[Array, Any]
"""What is compared, and with what."""


def tally(backend: Counting, kinks: Sequence[Kink]) -> Array:
    """How many elements lie above, how many below, and how many there are."""
    xp = backend.xp
    above = sum(backend.count(x > y) for x, y in kinks)
    below = sum(backend.count(x < y) for x, y in kinks)
    count = sum(max(math.prod(getattr(x, "shape", ())) for x in kink) for kink in kinks)
    counts = xp.astype(xp.stack([above, below]), xp.float32)
    return xp.concat([counts, xp.full_like(counts[:1], count)])


def level_tallies(backend: Counting, streams: Sequence[Array]) -> list[Array]:
    """For each stream, one that counts the elements that equal their neighbours.

    Where a field is level, it may rest on a kink that no table of operations knows, such as
    a tie in a pooling. It must then come back level.
    """
    xp, tallies = backend.xp, []
    for x in streams:
        if backend.number(x) == "real" and x.ndim and not backend.is_sharded(x, -1):
            level = backend.count(x[..., 1:] == x[..., :-1])
            counts = xp.astype(xp.stack([level]), xp.float32)
            size = xp.full_like(counts, math.prod(x.shape))
            tallies.append(xp.concat([counts, -counts, size]))
    return tallies


def crossings(backend: Backend, kept: Array, seen: Array) -> Array:
    """The relative error that would explain the difference of two tallies by chance.

    In a large array, any rounding takes a few elements across, as in the plain loop.
    """
    gap = backend.xp.max(backend.xp.abs(seen[:2] - kept[:2]))
    return gap * gap / (9 * kept[2] + 1)
