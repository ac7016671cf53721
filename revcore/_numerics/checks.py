"""Checks of the forward that need data, and so wait until its end.

A check stays on the device while the steps run. The backend then fetches all of a
call's checks at once, if its strategy lets it wait for the device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, final

from .._base.errors import Label, warn
from .._base.state import streams
from .._base.types import Array, State
from .grid import Grid


@final
@dataclass(frozen=True, slots=True)
class DeferredCheck:
    """A check whose result is still on the device. `report` is for `violation > 0`."""

    violation: Array
    report: Callable[[float], None]


def range_checks(label: Label, grid: Grid, state: State) -> tuple[DeferredCheck, ...]:
    """Notice a stream that is too small for the grid or too large for its range."""
    measure, detach = grid.backend.fuse(_out_of_range), grid.backend.detach
    return tuple(
        DeferredCheck(
            measure(grid, detach(x)), partial(_warn_of_range, label, grid, i, x.dtype)
        )
        for i, x in enumerate(streams(state))
    )


def arithmetic_in(
    label: Label, grid: Grid, exact: Array, moved: Array
) -> DeferredCheck:
    """Notice a `Rearrange` that treats a stream and its accumulator differently."""
    violation = _largest(grid.backend.xp, grid.backend.detach(exact - moved))
    return DeferredCheck(violation, partial(refuse_arithmetic, label))


def refuse_arithmetic(label: Label, _: object = None) -> None:
    """Refuse a `Rearrange` that computes."""
    raise ValueError(
        f"{label}: a Rearrange may only move elements, but this one changes their "
        "values, number or dtype. Describe it as a `Bijection`."
    )


def _largest(xp: Any, x: Array) -> Array:
    """The largest magnitude in `x`; zero if it is empty or not all finite."""
    if 0 in x.shape:
        return xp.astype(xp.sum(x), xp.float32)
    largest = xp.astype(xp.maximum(xp.max(x), -xp.min(x)), xp.float32)
    return xp.where(xp.isfinite(largest), largest, 0.0)


def _out_of_range(grid: Grid, x: Array) -> Array:
    xp = grid.backend.xp
    largest = _largest(xp, x)
    limit = min(grid.limit, float(xp.finfo(xp.float32).max))
    return xp.where((largest < grid.floor(x.dtype)) | (largest > limit), largest, 0.0)


def _warn_of_range(
    label: Label, grid: Grid, index: int, dtype: Any, largest: float
) -> None:
    if largest > grid.limit:
        trouble = f"beyond {grid.limit:.3g}, up to which sums are exact"
    else:
        trouble = f"too little for a grid of {grid.resolution:.3g}, which rounds it"
    # Put the stream where one of unit size stands on the default grid.
    power = round(math.log2(largest)) - (64 if grid.double else 32)
    warn(
        f"{label}: stream {index} reaches about 1e{round(math.log10(largest))}, "
        f"{trouble}. Pass `exact=2.0**{power}`, rescale the stream, or pass "
        "`exact=False`."
    )
