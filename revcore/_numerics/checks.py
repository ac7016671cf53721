"""Checks of the forward that need data, and so wait until its end.

A check stays on the device while the steps run. The backend then fetches all of a
call's checks at once, if its strategy lets it wait for the device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast, final

from .._base.backend import Backend
from .._base.errors import Label, warn
from .._base.state import Streams
from .._base.types import Array
from .grid import Accumulator, Grid, read
from .sketch import largest_element


@final
@dataclass(frozen=True, slots=True)
class DeferredCheck:
    """A check whose result is still on the device. `report` is for `violation > 0`."""

    violation: Array
    report: Callable[[float], None]


def range_checks(label: Label, state: Streams) -> tuple[DeferredCheck, ...]:
    """Notice a stream that is too small or too large for a resolution of the user's."""
    return tuple(
        DeferredCheck(
            stream.grid.backend.fuse(_out_of_range)(
                stream.grid, stream.grid.backend.detach(read(stream))
            ),
            partial(_warn_of_range, label, stream.grid, state.structure.name(i)),
        )
        for i, stream in enumerate(state)
        if isinstance(stream, Accumulator) and stream.grid.fixed
    )


def arithmetic_in(label: Label, stream: Accumulator, moved: Array) -> DeferredCheck:
    """Notice a `Rearrange` that treats a stream and its accumulator differently."""
    grid, planes, backend = stream.grid, stream.planes, stream.grid.backend
    if grid.layout == "pair":  # Decoding reads one plane, so fold the other into it.
        planes = grid.add(planes, backend.xp.zeros_like(moved), 1)
    gap = grid.decode(stream.dtype, planes) - backend.detach(moved)
    return DeferredCheck(_largest(backend, gap), partial(refuse_arithmetic, label))


def refuse_arithmetic(label: Label, _: object = None) -> None:
    """Refuse a `Rearrange` that computes."""
    raise ValueError(
        f"{label}: a Rearrange may only move elements, but this one changes their "
        "values, number or dtype. Describe it as a `Bijection`."
    )


def _largest(backend: Backend, x: Array) -> Array:
    """The largest magnitude in `x`; zero if it is not all finite."""
    size = backend.xp.astype(largest_element(backend, x), backend.xp.float32)
    return backend.xp.where(backend.xp.isfinite(size), size, 0.0)


def _limit(grid: Grid) -> float:
    """The magnitude up to which sums are exact."""
    return cast(float, grid.fixed) * grid.steps


def _out_of_range(grid: Grid, x: Array) -> Array:
    xp = grid.backend.xp
    largest = _largest(grid.backend, x)
    limit = min(_limit(grid), float(xp.finfo(xp.float32).max))
    # Below this, rounding to the grid visibly harms the stream.
    floor = cast(float, grid.fixed) / min(
        float(xp.finfo(x.dtype).eps) * 2.0**8, 2.0**-8
    )
    return xp.where((largest < floor) | (largest > limit), largest, 0.0)


def _warn_of_range(label: Label, grid: Grid, name: str, largest: float) -> None:
    if largest > _limit(grid):
        trouble = f"beyond {_limit(grid):.3g}, up to which sums are exact"
    else:
        trouble = f"too little for a grid of {grid.fixed:.3g}, which rounds it"
    # Put the stream where one of unit size stands on the default grid.
    power = round(math.log2(largest)) - (64 if grid.double else 32)
    warn(
        f"{label}: stream {name} reaches about 1e{round(math.log10(largest))}, "
        f"{trouble}. Pass `exact=2.0**{power}`, or `exact=True` to fit each stream's "
        "own size."
    )
