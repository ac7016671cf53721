"""Exact accumulators: streams on a fixed grid, where subtraction undoes addition.

A stream's value is a whole number of grid steps, held in one of two layouts:

- Wide: one float64 plane holds the value.
- Split: a coarse float plane holds multiples of 2^bits steps, and a fine integer plane
  the rest, within [-2^(bits-1), 2^(bits-1)). Each value has one such form, so undoing
  an addition restores the very planes. NaN and infinity live in the coarse plane.

Every product here is by a power of two, so no compiler's fusion changes a bit.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, final

from .._base.backend import Backend
from .._base.state import streams
from .._base.types import Array, State

Planes: TypeAlias = tuple[Array, ...]


@final
@dataclass(frozen=True, slots=True)
class Grid:
    """The resolution and layout of one segment's accumulators.

    Attributes:
        backend: Whose arrays the planes are.
        resolution: The size of a step, a power of two.
        double: Whether some stream is float64.
        wide: Whether the layout is wide rather than split.
    """

    backend: Backend
    resolution: float
    double: bool
    wide: bool

    @classmethod
    def fit(cls, backend: Backend, state: State, exact: bool | float) -> "Grid":
        """The grid for `state`. It depends on dtypes and devices, never on data."""
        arrays = streams(state)
        double = any(x.dtype == backend.xp.float64 for x in arrays)
        wide = not double and all(map(backend.prefers_float64, arrays))
        if exact is True:
            return cls(backend, 2.0 ** (-64 if double else -32), double, wide)
        return cls(backend, 2.0 ** math.floor(math.log2(exact)), double, wide)

    @property
    def limit(self) -> float:
        """The magnitude up to which sums are exact."""
        return self.resolution * 2.0 ** (113 if self.double else 52)

    def floor(self, dtype: Any) -> float:
        """The magnitude below which rounding to the grid visibly harms a stream."""
        epsilon = float(self.backend.xp.finfo(dtype).eps)
        return self.resolution / min(epsilon * 2.0**8, 2.0**-8)

    def add(self, planes: Planes | None, value: Array, sign: int = 1) -> Planes:
        """`planes + sign * value`, the value rounded. This may use up `planes`."""
        formula = self.backend.fuse(_add_wide if self.wide else _add_split)
        return tuple(formula((self, sign), planes, self.backend.detach(value)))

    def decode(self, dtype: Any, planes: Planes) -> Array:
        """The value of `planes`, rounded to `dtype`, in a new array."""
        return self.backend.fuse(_decode)((self, dtype), planes)


def _add_wide(how: tuple[Grid, int], planes: Planes | None, value: Array) -> Planes:
    grid, sign = how
    backend, xp = grid.backend, grid.backend.xp
    steps = xp.astype(value, xp.float32, copy=False) * (sign / grid.resolution)
    steps = backend.round_into(steps)
    if planes is not None:
        return (backend.accumulate(planes[0], steps, grid.resolution),)
    steps *= grid.resolution
    # Adding zero turns -0.0 into 0.0, which is what a sum and its undoing give.
    return (xp.astype(backend.add_into(steps, 0.0), xp.float64),)


def _add_split(how: tuple[Grid, int], planes: Planes | None, value: Array) -> Planes:
    grid, sign = how
    xp = grid.backend.xp
    real, whole, bits = (
        (xp.float64, xp.int64, 61) if grid.double else (xp.float32, xp.int32, 29)
    )
    units = xp.astype(value, real, copy=False) * (sign * 2.0**-bits / grid.resolution)
    coarse = xp.round(units)
    fine = xp.astype(xp.round((units - coarse) * 2.0**bits), whole)
    if planes is not None:
        coarse, fine = planes[0] + coarse, planes[1] + fine
    carry = (fine + (1 << bits - 1)) >> bits
    return coarse + xp.astype(carry, real), fine - (carry << bits)


def _decode(how: tuple[Grid, Any], planes: Planes) -> Array:
    grid, dtype = how
    xp = grid.backend.xp
    if grid.wide:
        return xp.astype(xp.astype(planes[0], xp.float32), dtype, copy=False)
    coarse, fine = planes
    steps = coarse * 2.0 ** (61 if grid.double else 29)
    steps = grid.backend.add_into(steps, xp.astype(fine, coarse.dtype))
    steps *= grid.resolution
    return xp.astype(steps, dtype, copy=False)


@final
@dataclass(frozen=True, slots=True)
class Accumulator:
    """One stream of an exact segment.

    Attributes:
        planes: The exact value. It has no derivative.
        view: The value in the stream's dtype, which carries the derivatives; or `None`
            where none are needed, to save its memory.
        grid: What the planes mean.
        dtype: The stream's dtype.
    """

    planes: Planes
    view: Array | None
    grid: Grid
    dtype: Any

    @classmethod
    def of(cls, grid: Grid, planes: Planes, dtype: Any, *terms: Array) -> "Accumulator":
        """The stream that holds `planes` and is differentiated as `sum(terms)`."""
        decode = partial(grid.decode, dtype)
        view = grid.backend.attach(decode, planes, terms) if terms else None
        return cls(planes, view, grid, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.planes[0].shape)

    def plus(self, value: Array, sign: int, dtype: Any) -> "Accumulator":
        """`self + sign * value`, to be read as `dtype`. This may use up the planes."""
        planes = self.grid.add(self.planes, value, sign)
        if self.view is None:
            return self.of(self.grid, planes, dtype)
        term = value if sign > 0 else -value
        return self.of(self.grid, planes, dtype, self.view, term)


def read(stream: Accumulator | Array) -> Array:
    """A stream as the array that the user's functions see."""
    if not isinstance(stream, Accumulator):
        return stream
    if stream.view is None:
        return stream.grid.decode(stream.dtype, stream.planes)
    return stream.view
