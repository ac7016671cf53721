"""Sketches: a few numbers by which to tell how far an array is from one that is gone.

A sketch of an array is four pseudo-random projections of it. Changing the array by `d`
moves each of them by about `|d|`, wherever in the array the change falls, so two
sketches tell the relative error between two arrays that never existed together. One
changed token in a million moves them by 1e-3 of the array's norm, and float32 noise by
1e-7.

Elements that are not finite are left out, and counted in a fifth place. So one example
that has diverged hides nothing of the others.
"""

import functools
import math
from functools import partial
from typing import Any, NamedTuple

from .._base.backend import Backend, wide, widened
from .._base.types import Array, Function

_PROJECTIONS = 4


class Sketch(NamedTuple):
    """What the forward keeps of an array. A replay needs only the projections."""

    projections: Array
    norm: Array

    @property
    def holes(self) -> Array:
        """How many elements were not finite."""
        return self.projections[..., _PROJECTIONS]


def projections(backend: Backend, x: Array) -> Array:
    return _projected(backend, *_finite_part(backend, x))


def forward_sketch(backend: Backend, x: Array) -> Sketch:
    x, holes = _finite_part(backend, x)
    return Sketch(_projected(backend, x, holes), backend.norm(x))


def _finite_part(backend: Backend, x: Array, axis: int | None = None) -> Any:
    xp, x = backend.xp, as_reals(backend, x)
    finite = xp.isfinite(x)
    return xp.where(finite, x, 0), xp.astype(
        xp.count_nonzero(~finite, axis=axis), x.dtype
    )


def _projected(backend: Backend, x: Array, holes: Array) -> Array:
    project = _projector(backend, x.shape, x.dtype, backend.device_of(x))
    return backend.xp.concat([project(x), holes[None]])


def sketcher(backend: Backend, x: Array) -> Function:
    """The first four `projections`, given `as_reals` of a finite array like `x`."""
    xp, number = backend.xp, backend.number(x)
    shape = (*x.shape, 2) if number == "complex" else tuple(x.shape)
    dtype = wide(xp, x.dtype) if backend.is_inexact(x) else xp.float32
    return _projector(backend, shape, dtype, backend.device_of(x))


def sketch_rows(backend: Backend, rows: Array) -> Sketch:
    """Of each row of a matrix. Padding the rows with zeros changes none."""
    xp, (rows, holes) = backend.xp, _finite_part(backend, rows, axis=1)
    probes = _probes(xp, rows.shape[1], 1, rows.dtype, backend.device_of(rows))
    projected = backend.matmul(rows, xp.reshape(probes, (-1, _PROJECTIONS)))
    projected = xp.concat([projected, holes[:, None]], axis=1)
    return Sketch(projected, xp.linalg.vector_norm(rows, axis=1))


def largest_element(backend: Backend, x: Array) -> Array:
    """The largest magnitude in `x`, which is finite if all of `x` is."""
    xp = backend.xp
    if backend.number(x) != "real":
        x = as_reals(backend, x)
    if 0 in x.shape:
        return widened(xp, xp.sum(x))
    axes = tuple(range(x.ndim))  # ONNX wants them spelled out.
    return widened(xp, xp.maximum(xp.max(x, axis=axes), -xp.min(x, axis=axes)))


def size_of(backend: Backend, x: Array) -> Array:
    """The norm of `x`, or its largest element if the squares leave the range."""
    xp, largest = backend.xp, largest_element(backend, x)
    norm = backend.norm(as_reals(backend, x))
    return xp.where(xp.isfinite(norm) & (norm > largest), norm, largest)


def size_in(backend: Backend, sketch: Sketch) -> Array:
    """The norm, or the projections' estimate of it if the squares left the range."""
    xp, norm = backend.xp, sketch.norm
    estimate = xp.max(xp.abs(sketch.projections[..., :_PROJECTIONS]), axis=-1)
    return xp.where(xp.isfinite(norm) & (norm > estimate / 8), norm, estimate)


def distance(backend: Backend, kept: Sketch, replayed: Array) -> Array:
    """The norm of the difference of two arrays, or NaN if their holes differ."""
    xp, gaps = backend.xp, backend.xp.abs(replayed - kept.projections)
    gap = xp.mean(gaps[..., :_PROJECTIONS], axis=-1)
    return xp.where(gaps[..., _PROJECTIONS] == 0, gap, math.nan)


def as_reals(backend: Backend, x: Array) -> Array:
    """Floats of 32 bits or more that change when `x` does, with no derivative."""
    xp, x = backend.xp, backend.detach(x)
    if x.dtype in (xp.float32, xp.float64):
        return x
    match backend.number(x):
        case "real":
            return xp.astype(x, xp.float32)
        case "complex":
            return widened(xp, xp.stack([xp.real(x), xp.imag(x)], axis=-1))
        case "key":
            x = backend.key_data(x)
    # An integer that is off by one is wrong, however large it is.
    bits = scrambled(xp.astype(x, xp.int32) + 1) >> 16
    return xp.astype(bits, xp.float32)


@functools.lru_cache(maxsize=64)
def _projector(
    backend: Backend, shape: tuple[int, ...], dtype: Any, device: Any
) -> Function:
    """Projects arrays of `shape` as matrices whose probes are much smaller than they are.

    Any axis may be sharded, and merging or cutting one would gather it.
    """
    reshape, axis = backend.xp.reshape, len(shape) - 1
    matrix = partial(backend.projector, dtype=dtype, device=device, probes=_probes)
    if not shape:
        return lambda x: _projector(backend, (1,), dtype, device)(x[None])
    while axis and math.prod(shape[axis:]) < 32:
        axis -= 1
    if math.prod(shape[:axis]) >= 32 or math.prod(shape[axis:]) <= 2**12:
        return matrix(shape, axis)
    # A few long rows. Split off an axis that takes the shards, and fold what is left.
    outer, inner = shape[:axis], shape[axis + 1 :]
    shards = math.gcd(shape[axis], backend.most_shards())
    outer, length = (*outer, shards), shape[axis] // shards
    block = 256 // math.prod(inner)
    rows, rest = divmod(length, block)
    folded, front = (*outer, rows, block, *inner), (slice(None),) * len(outer)
    head, tail = (
        matrix(folded, len(outer) + 1),
        matrix((*outer, rest, *inner), len(outer)),
    )

    def project(x: Array) -> Array:
        x = reshape(x, (*outer, length, *inner))
        total = head(reshape(x[*front, : rows * block], folded))
        return total + tail(x[*front, rows * block :]) if rest else total

    return project


def scrambled(bits: Array) -> Array:
    """A hash of each of some 32-bit integers."""
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * factor
    return bits


def _probes(xp: Any, count: int, side: int, dtype: Any, device: Any) -> Array:
    """Weights of random sign and a size from 0.5 to 1.5, which use no generator."""
    indices = xp.arange(_PROJECTIONS * count, dtype=xp.int32, device=device)
    bits = scrambled(indices + (2 - side) * 0x1234567)
    size = xp.astype((bits >> 12) & 0xFFFF, dtype) * 2.0**-16 + 0.5
    return xp.reshape(xp.where(bits < 0, -size, size), (_PROJECTIONS, count))
