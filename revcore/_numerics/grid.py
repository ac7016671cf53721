"""Accumulators: streams held in more bits, where subtraction undoes addition.

Each value is rounded to its stream's grid before it is added. A sum of whole steps is
exact while it fits the accumulator, and beyond that it rounds as a wide float does. A
complex stream is two real ones. There are three layouts:

- wide: one float64 plane, which holds 2^52 steps.
- pair: the nearest float, and what it misses by. Two float32 hold 2^48 steps.
- split, for `exact=<number>`: a float plane of multiples of 2^bits steps, and an integer
  plane of the rest, within [-2^(bits-1), 2^(bits-1)). It holds 2^52 steps in 32 bits.

A sum has one form in each, so undoing an addition restores the very planes. Every
product here is by a power of two, so no compiler's fusion changes a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias, cast, final

from .._base.backend import Backend, smallest_positive, wide
from .._base.state import Streams
from .._base.types import Array, Function

Planes: TypeAlias = tuple[Array, ...]

ROUNDER = 1.5 * 2.0**52
"""Adding so many steps in float64, and taking them off again, rounds to a whole step."""

MASK = 2.0**20
"""An element of this size may be a mask, and says nothing of the others."""


@final
@dataclass(frozen=True, slots=True)
class Grid:
    """What the accumulators of one segment share.

    Attributes:
        backend: Whose arrays the planes are.
        double: Whether some stream has 64-bit parts.
        fixed: The resolution that the user chose, if any.
    """

    backend: Backend
    layout: Literal["wide", "pair", "split"]
    double: bool
    fixed: float | None

    @classmethod
    def fit(
        cls, backend: Backend, streams: Sequence[Array], exact: bool | float
    ) -> "Grid":
        xp = backend.xp
        double = any(wide(xp, x.dtype) == xp.float64 for x in streams)
        fixed = None if exact is True else 2.0 ** math.floor(math.log2(exact))
        if not double and all(map(backend.prefers_float64, streams)):
            return cls(backend, "wide", double, fixed)
        return cls(backend, "split" if fixed else "pair", double, fixed)

    @property
    def real(self) -> Any:
        """The dtype of the first plane."""
        xp = self.backend.xp
        return xp.float64 if self.double or self.layout == "wide" else xp.float32

    @property
    def depth(self) -> int:
        """How many planes a real stream has."""
        return 1 if self.layout == "wide" else 2

    @property
    def steps(self) -> float:
        """How many an accumulator holds."""
        if self.layout == "pair":
            return 2.0 ** (106 if self.double else 48)
        return 2.0 ** (113 if self.double else 52)

    def resolution(self, x: Array) -> Array:
        """The size of a step, for a stream that enters as `x`."""
        return self.backend.fuse(_resolution)(self, self.backend.detach(x))

    def add(self, planes: Planes, resolution: Array, value: Array, sign: int) -> Planes:
        """`planes + sign * value`, the value rounded. No planes stand for zero."""
        formula = self.backend.fuse(_add)
        return tuple(
            formula((self, sign), planes, resolution, self.backend.detach(value))
        )

    def decode(self, dtype: Any, planes: Planes) -> Array:
        """The value of `planes`, rounded to `dtype`, in a new array."""
        return self.backend.fuse(_decode)((self, dtype), planes)


def _resolution(grid: Grid, x: Array) -> Array:
    """2^-32, or 2^-64 for doubles, from a size of 1/8 up, and finer in proportion below.

    Too fine a grid only makes the reversal inexact, where too coarse a one spoils the
    forward. So zeros, whose size is unknown, get none.
    """
    backend, xp = grid.backend, grid.backend.xp
    if grid.fixed or 0 in x.shape:
        return xp.full(
            (), grid.fixed or 0, dtype=grid.real, device=backend.device_of(x)
        )
    sizes = xp.astype(xp.abs(x), xp.float64 if grid.double else xp.float32, copy=False)
    size = xp.max(xp.where(sizes < MASK, sizes, 0), axis=tuple(range(x.ndim)))
    ulp = backend.ulp(size)
    steps, coarsest = (2.0**-9, 2.0**-64) if grid.double else (2.0**-6, 2.0**-32)
    return xp.astype(xp.where(ulp * steps < coarsest, ulp * steps, coarsest), grid.real)


def _add(
    how: tuple[Grid, int], planes: Planes, resolution: Array, value: Array
) -> Planes:
    grid, sign = how
    backend, xp, depth = grid.backend, grid.backend.xp, grid.depth
    parts = [value]
    if backend.number(value) == "complex":
        parts = [xp.real(value), xp.imag(value)]
    new: Planes = ()
    for part in parts:
        own, part = planes[len(new) :][:depth], xp.astype(part, grid.real, copy=False)
        new += _FORMULAS[grid.layout](
            grid, own, resolution, part if sign > 0 else -part
        )
    return new + planes[len(new) :]


def _add_wide(grid: Grid, planes: Planes, resolution: Array, value: Array) -> Planes:
    rounded = (value + ROUNDER * resolution) - ROUNDER * resolution
    return (planes[0] + rounded if planes else rounded,)


def _add_pair(grid: Grid, planes: Planes, resolution: Array, value: Array) -> Planes:
    xp = grid.backend.xp
    # A larger value is whole already, and might overflow. The choice also keeps XLA from
    # contracting a branch's last product into the sum, which would then not be exact.
    small = xp.abs(value) < resolution * 2.0 ** (52 if grid.double else 23)
    value = xp.where(small, xp.round(value / resolution) * resolution, value)
    if not planes:  # A sum and its undoing never give -0.0.
        return xp.where(value == 0, 0, value), xp.zeros_like(value)
    high, low = planes
    total = high + value  # Knuth's two-sum finds what this rounds away.
    taken = total - high
    low = low + ((high - (total - taken)) + (value - taken))
    low = xp.where(xp.isfinite(low), low, 0)
    high = total + low
    return high, xp.where(xp.isfinite(high), low - (high - total), 0)


def _add_split(grid: Grid, planes: Planes, _: Array, value: Array) -> Planes:
    xp = grid.backend.xp
    whole, bits = (xp.int64, 61) if grid.double else (xp.int32, 29)
    units = value * (2.0**-bits / cast(float, grid.fixed))
    coarse = xp.round(units)
    fine = xp.astype(xp.round((units - coarse) * 2.0**bits), whole)
    if planes:
        coarse, fine = planes[0] + coarse, planes[1] + fine
    carry = (fine + (1 << bits - 1)) >> bits
    return coarse + xp.astype(carry, grid.real), fine - (carry << bits)


_FORMULAS = {"wide": _add_wide, "pair": _add_pair, "split": _add_split}


def _decode(how: tuple[Grid, Any], planes: Planes) -> Array:
    grid, dtype = how
    xp, depth = grid.backend.xp, grid.depth
    real = xp.float64 if grid.double else xp.float32
    if len(planes) > depth:
        parts = (_decode((grid, real), planes[i : i + depth]) for i in (0, depth))
        return xp.astype(grid.backend.complex(*parts), dtype, copy=False)
    value = planes[0]
    if grid.layout == "split":
        steps = value * 2.0 ** (61 if grid.double else 29) + xp.astype(planes[1], real)
        value = steps * grid.fixed
    value = xp.astype(value, real, copy=False)
    return xp.astype(value, dtype, copy=value is planes[0])


@final
@dataclass(slots=True, eq=False)
class Accumulator:
    """One floating stream of an exact segment.

    Attributes:
        planes: The exact value. It has no derivative.
        view: The value in the stream's dtype, which carries the derivatives; or `None`
            where none are needed, to save its memory.
        resolution: The size of a step, a power of two. For a stream that enters as
            zeros it is zero, until a value gives it a size.
        grid: What the planes mean.
        dtype: The stream's dtype.
        owned: Whether an update may write the planes, since no checkpoint holds them.
    """

    planes: Planes
    view: Array | None
    resolution: Array
    grid: Grid
    dtype: Any
    owned: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.planes[0].shape)

    @property
    def limit(self) -> Array:
        """The magnitude up to which its sums are exact."""
        return self.resolution * self.grid.steps

    def sized_by(self, value: Array) -> "Accumulator":
        """This stream, with a grid for `value` if it has none.

        All that was added before is zero on any grid, so it is undone as well on this.
        """
        resolution = self.grid.backend.resolution_after(self, value)
        return (
            self
            if resolution is self.resolution
            else replace(self, resolution=resolution)
        )

    def holding(self, planes: Planes, dtype: Any, *terms: Array) -> "Accumulator":
        """A stream on this grid that holds `planes`, differentiated as `sum(terms)`."""
        grid = self.grid
        view = (
            grid.backend.attach(partial(grid.decode, dtype), planes, terms)
            if terms
            else None
        )
        return Accumulator(planes, view, self.resolution, grid, dtype)


def finest(backend: Backend, resolutions: Sequence[Array]) -> Array:
    """The smallest that is not zero, if there is one."""
    return smallest_positive(backend.xp, backend.xp.stack(resolutions))


def onto_grid(
    backend: Backend, state: Streams, exact: bool | float, *, together: bool
) -> Streams:
    """`state`, with an accumulator for each floating stream.

    Args:
        together: Whether elements will move between streams. All that have a size then
            share the finest resolution.
    """
    indices = [i for i, x in enumerate(state) if backend.is_inexact(x)]
    arrays = [state[i] for i in indices]
    grid = Grid.fit(backend, arrays, exact)
    resolutions = list(map(grid.resolution, arrays))
    if together and arrays:
        shared = finest(backend, resolutions)
        resolutions = [backend.xp.minimum(own, shared) for own in resolutions]

    def accumulator(x: Array, resolution: Array) -> Accumulator:
        empty = Accumulator((), x, resolution, grid, x.dtype)
        return cast(Accumulator, backend.update_stream(empty, x, 1, x.dtype, None)[0])

    return state.put(indices, map(accumulator, arrays, resolutions))


def resolution_after(stream: Accumulator, value: Array) -> Array:
    """The stream's resolution, or one for `value` if it has none."""
    grid, own = stream.grid, stream.resolution
    return (
        own
        if grid.fixed
        else grid.backend.xp.where(own == 0, grid.resolution(value), own)
    )


def update_stream(
    stream: Accumulator, value: Array, sign: int, dtype: Any, sketch: Function | None
) -> tuple[Accumulator, Any]:
    """`stream + sign * value`, to be read as `dtype`, and `sketch(value)` if asked.

    This is all that a coupling does besides its branch, so it is the one operation that
    a backend may replace by a kernel. That may use up planes that are `owned`. A stream
    with no planes yet starts as `value`.
    """
    planes = stream.grid.add(stream.planes, stream.resolution, value, sign)
    terms: list[Array] = []
    if stream.view is not None:
        terms = (
            [stream.view, value if sign > 0 else -value] if stream.planes else [value]
        )
    sketched = sketch and sketch(stream.grid.backend.detach(value))
    return stream.holding(planes, dtype, *terms), sketched


def read(stream: Accumulator | Array) -> Array:
    """A stream as the array that the user's functions see."""
    if type(stream) is not Accumulator:
        return stream
    if stream.view is None:
        return stream.grid.decode(stream.dtype, stream.planes)
    return stream.view


def is_exact(state: Streams) -> bool:
    """Whether `state` is inside an exact segment."""
    return Accumulator in map(type, state)
