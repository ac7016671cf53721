"""Accumulators: streams held in more bits, where subtraction undoes addition.

An accumulator is a float with about twice the stream's digits, so each element keeps its
own scale. A sum of values with the stream's digits nearly always fits it exactly. The
backends notice one that does not. A complex stream is two real ones. There are two layouts:

- wide: one float64 plane, with 53 bits.
- pair: the nearest float, and what it misses by. Two float32 have 48 bits.

A sum has one form in each, so undoing an addition restores the very planes. Every
product here is by a power of two, so no compiler's fusion changes a bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, cast, final

from .._base.backend import Backend, wide
from .._base.state import Streams
from .._base.types import Array, Function

Planes: TypeAlias = tuple[Array, ...]

_UNEVEN = 0.77  # So that no round number lies where the rounding changes its step.

SHIFT = _UNEVEN * 2.0**19
"""Adding so many times a sum's size in float64, and taking that off, rounds a value."""


@final
@dataclass(frozen=True, slots=True)
class Grid:
    """What the accumulators of one segment share.

    Attributes:
        backend: Whose arrays the planes are.
        double: Whether some stream has 64-bit parts.
        fixed: The step to which the user wants all values rounded, if any.
    """

    backend: Backend
    layout: Literal["wide", "pair"]
    double: bool
    fixed: float | None

    @classmethod
    def fit(
        cls, backend: Backend, streams: Sequence[Array], exact: bool | float
    ) -> "Grid":
        xp = backend.xp
        double = any(wide(xp, x.dtype) == xp.float64 for x in streams)
        fixed = None if exact is True else 2.0 ** math.floor(math.log2(exact))
        is_wide = not double and all(map(backend.prefers_float64, streams))
        return cls(backend, "wide" if is_wide else "pair", double, fixed)

    @property
    def real(self) -> Any:
        """The dtype of the planes."""
        xp = self.backend.xp
        return xp.float64 if self.double or self.layout == "wide" else xp.float32

    @property
    def depth(self) -> int:
        """How many planes a real stream has."""
        return 1 if self.layout == "wide" else 2

    @property
    def steps(self) -> float:
        """How many of a fixed size an accumulator holds."""
        return 2.0 ** (52 if self.layout == "wide" else 106 if self.double else 48)

    def add(self, planes: Planes, value: Array, sign: int) -> Planes:
        """`planes + sign * value`. No planes stand for zero."""
        formula = self.backend.fuse(_add)
        return tuple(formula((self, sign), planes, self.backend.detach(value)))

    def decode(self, dtype: Any, planes: Planes) -> Array:
        """The value of `planes`, rounded to `dtype`, in a new array."""
        return self.backend.fuse(_decode)((self, dtype), planes)


def _add(how: tuple[Grid, int], planes: Planes, value: Array) -> Planes:
    grid, sign = how
    backend, xp, depth = grid.backend, grid.backend.xp, grid.depth
    parts = [value]
    if backend.number(value) == "complex":
        parts = [xp.real(value), xp.imag(value)]
    new: Planes = ()
    for part in parts:
        own = planes[len(new) :][:depth]
        term = xp.astype(part, grid.real, copy=False)
        term = term if sign > 0 else -term
        if grid.fixed:
            term = _rounded(xp, term, grid.fixed)
        if grid.layout == "wide":
            term = (
                term
                if grid.fixed or not own
                else sign * _coarsened(grid, own[0], term, sign)
            )
            new += ((own[0] if own else 0) + term,)
        else:
            new += _add_to_pair(grid, own, term)
    return new + planes[len(new) :]


def _rounded(xp: Any, value: Array, step: Any) -> Array:
    """To a whole `step`, which is a power of two.

    A larger value is whole already, and might overflow. The choice also keeps XLA from
    contracting a branch's last product into the sum, which would then not be exact.
    """
    is_small = xp.abs(value) < step / xp.finfo(value.dtype).eps
    return xp.where(is_small, xp.round(value / step) * step, value)


def _coarsened(grid: Grid, plane: Array, term: Array, sign: int) -> Array:
    """`sign * term`, rounded as `_add_to_pair` explains."""
    xp = grid.backend.xp
    size = xp.abs((plane + term * 0.5) * SHIFT)
    shift = xp.where(size < math.inf, grid.backend.ulp(size) * 2.0**52, 0)
    return (sign * term + shift) - shift


def _add_to_pair(grid: Grid, planes: Planes, value: Array) -> Planes:
    xp = grid.backend.xp
    if not planes:
        return value * 1, xp.zeros_like(value)  # A copy, which XLA need not make.
    if not grid.fixed:
        # A faint value would fill the last bits, which a growing sum then loses. So it is
        # rounded, 2^10 times more finely than by a plain sum, and alike when it is undone.
        size = xp.abs(planes[0] + value * 0.5) * _UNEVEN
        shift = grid.backend.ulp(size) * (1.5 * 2.0**-10 / xp.finfo(size.dtype).eps)
        is_faint = (xp.abs(value) < shift * 0.25) & (size < math.inf)
        value = xp.where(is_faint, (value + shift) - shift, value)
    high, low = planes
    total = high + value  # Knuth's two-sum finds what this rounds away.
    taken = total - high
    low = low + ((high - (total - taken)) + (value - taken))
    low = xp.where(xp.isfinite(low), low, 0)
    high = total + low
    return high, xp.where(xp.isfinite(high), low - (high - total), 0)


def _decode(how: tuple[Grid, Any], planes: Planes) -> Array:
    grid, dtype = how
    xp, depth = grid.backend.xp, grid.depth
    real = xp.float64 if grid.double else xp.float32
    if len(planes) > depth:
        parts = (_decode((grid, real), planes[i : i + depth]) for i in (0, depth))
        return xp.astype(grid.backend.complex(*parts), dtype, copy=False)
    value = xp.astype(planes[0], real, copy=False)
    return xp.astype(value, dtype, copy=value is planes[0])


@final
@dataclass(slots=True, eq=False)
class Accumulator:
    """One floating stream of an exact segment.

    Attributes:
        planes: The exact value. It has no derivative.
        view: The value in the stream's dtype, which carries the derivatives; or `None`
            where none are needed, to save its memory.
        grid: What the planes mean.
        dtype: The stream's dtype.
        owned: Whether an update may write the planes, since no checkpoint holds them.
        spills: If it is a list, Torch's update adds to it what subtraction cannot restore.
    """

    planes: Planes
    view: Array | None
    grid: Grid
    dtype: Any
    owned: bool = True
    spills: list[Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.planes[0].shape)

    def holding(self, planes: Planes, dtype: Any, *terms: Array) -> "Accumulator":
        """A stream on this grid that holds `planes`, differentiated as `sum(terms)`."""
        grid = self.grid
        view = (
            grid.backend.attach(partial(grid.decode, dtype), planes, terms)
            if terms
            else None
        )
        return Accumulator(planes, view, grid, dtype)


def onto_grid(backend: Backend, state: Streams, exact: bool | float) -> Streams:
    """`state`, with an accumulator for each floating stream."""
    indices = [i for i, x in enumerate(state) if backend.is_inexact(x)]
    arrays = [state[i] for i in indices]
    grid = Grid.fit(backend, arrays, exact)

    def accumulator(x: Array) -> Accumulator:
        empty = Accumulator((), x, grid, x.dtype)
        return cast(Accumulator, backend.update_stream(empty, x, 1, x.dtype, None)[0])

    return state.put(indices, map(accumulator, arrays))


def update_stream(
    stream: Accumulator, value: Array, sign: int, dtype: Any, sketch: Function | None
) -> tuple[Accumulator, Any]:
    """`stream + sign * value`, to be read as `dtype`, and `sketch(value)` if asked.

    This is all that a coupling does besides its branch, so it is the one operation that
    a backend may replace by a kernel. That may use up planes that are `owned`. A stream
    with no planes yet starts as `value`.
    """
    planes = stream.grid.add(stream.planes, value, sign)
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
