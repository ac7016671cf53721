"""Fingerprints: a few numbers by which to tell whether an inverse has rebuilt an array.

A sketch cannot see a small element beside large ones. A fingerprint projects, in place of
each element, a **term** that depends on how small it is among the others:

- An ordinary element counts by its square root. So one that has come near zero by
  cancellation, where the plain loop has few digits too, may be off by much of its size.
- One that is smaller than chance explains must have its own digits right.
- A zero must come back as a zero. In a large array cancellation makes a few, and so a few
  may not.

Each backend projects the terms in the way that is fastest for it. The mean gap between two
arrays' projections, over the square root of their count, is their **misfit**. That is about
the relative error of each element.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.types import Array
from .counting import Counting
from .guard import Allowance, least_drift

# An odd factor, so that the integers' wrapping is unrelated to powers of two.
_TURNS = 363


class Scale(NamedTuple):
    """What the forward's array says about how to weigh each element.

    Attributes:
        usual: The mean of its roots.
        small: How many of its elements are smaller than chance explains.
    """

    usual: Any
    small: Any


class Precision(NamedTuple):
    """The `eps` of an array's dtype, and the one that its step is held to."""

    own: float
    step: float

    @classmethod
    def of(cls, backend: Counting, x: Array, step: float) -> "Precision":
        is_inexact = backend.is_inexact(x)
        return cls(float(backend.xp.finfo(x.dtype).eps) if is_inexact else 0.0, step)

    @property
    def limit(self) -> float:
        return least_drift(max(self))

    @property
    def weight(self) -> float:
        """What its errors count for. One that is coarser than its step has more room."""
        return least_drift(self.step) / self.limit

    def is_strict(self, allowance: Allowance) -> bool:
        """Whether `strictness` applies to the array."""
        return allowance.is_strict(self.own) and self.weight == 1


def signed_roots(backend: Counting, reals: Array) -> Array:
    """Square roots to within 6%, with the elements' signs. Halving the bits makes them."""
    width, digits = (64, 52) if reals.dtype == backend.xp.float64 else (32, 23)
    second = 1 << (width - 2)
    bits = backend.bits(reals) >> 1
    bits &= ~second  # The shift has copied the sign there.
    bits += (second - (1 << digits)) >> 1
    return bits.view(reals.dtype)


def usual_root(backend: Counting, reals: Array) -> Array:
    xp, roots = backend.xp, _roots(backend, reals)
    return xp.sum(roots) / _count(reals) + xp.finfo(roots.dtype).smallest_normal


def scale_of(backend: Counting, reals: Array, usual: Array) -> Scale:
    roots = _roots(backend, reals)
    small = backend.count((roots > 0) & (roots < _edge(reals, usual)))
    return Scale(usual, backend.xp.astype(small, reals.dtype))


def terms(backend: Counting, reals: Array, scale: Scale, precision: Precision) -> Array:
    """What is projected in place of each element."""
    xp, count, roots = backend.xp, _count(reals), _roots(backend, reals)
    limit, edge = precision.limit, _edge(reals, scale.usual)
    octaves = backend.bits(edge) - backend.bits(xp.minimum(roots, edge))
    # A triangle wave of the logarithm, which keeps all its digits and stays bounded.
    wave = xp.abs(xp.astype(octaves * _TURNS, reals.dtype))
    height = 2.0 ** (-63 if reals.dtype == xp.float64 else -31) * max(limit / 1e-5, 1)
    # However few they are, the small elements count for as much as all the others.
    weight = height * (count / (scale.small + 1)) ** 0.5
    found = xp.copysign(roots * (2 / scale.usual) + wave * weight, reals)
    chance = count * precision.own / 2
    zero = limit * math.sqrt(count) * (8 if chance < 2e-3 else (4 + 4 * chance) ** -0.5)
    others = xp.where(reals == 0, xp.full_like(scale.usual, zero), -1.0)
    return xp.where(roots > 0, found, others)


def is_ordinary(reals: Array, least: Any, most: Any, usual: Any) -> Any:
    """Whether all `terms` are twice the `signed_roots` over the usual one.

    Most arrays are so, and those terms take a third of the time.

    Args:
        least: The least magnitude among the `signed_roots`.
        most: No less than the largest.
    """
    infinite = 2.0 ** (512 if reals.dtype.itemsize == 8 else 64)  # As a root.
    return (least > _edge(reals, usual)) & (least > 2 / infinite) & (most < infinite)


def strictness(
    backend: Counting,
    before: Array,
    after: Array,
    usual: Any,
    own: float,
    allowance: Allowance,
) -> Array:
    """By how much to multiply the misfit of what an inverse of the user's has made.

    The limit is some eighty roundings. A step that changes its state little rounds it only
    once, and an error of eighty would show wherever the state is far from zero. Coarser
    arithmetic than the state's `own` explains errors only in how it varies.

    Args:
        usual: The usual root of the state `before` the step.
    """
    xp, sizes, count = backend.xp, backend.sizes(before), _count(before)
    # The ordinary elements near zero magnify any rounding in a misfit.
    least = xp.minimum(_edge(before, usual), usual / 16) ** 2
    inverses = xp.where(sizes > least, 1 / sizes, 0)
    spread = usual * (xp.sum(inverses) / count) ** 0.5
    change = xp.max(backend.sizes(after - before)) / usual**2
    fineness = least_drift(own) / allowance.limit
    explained = (allowance.share or 1) * fineness * spread * (1 + 8 * change)
    if fineness < 1:
        deviation = xp.sum(backend.sizes(before - xp.sum(before) / count)) / count
        explained = explained + change + 2 * deviation / usual**2
    return xp.where((explained > 0) & (explained < 1), 1 / explained, 1)


def mismatch(
    backend: Counting,
    streams: Sequence[Sequence[Array]],
    precisions: Sequence[Precision],
    allowance: Allowance,
) -> Array:
    """About the worst relative error in what a step makes of the input that was rebuilt.

    This sees one element for which an inverse is mistaken, however many others there are.
    It forgives the rounding of the step's largest change, except in an element that stays
    smaller than chance explains. Beyond that, a stream that is finer than its step may be
    off only by a few roundings of its own.

    Args:
        streams: For each, the reals of the rebuilt input, of the output, and of the output
            of that input.
    """
    xp = backend.xp
    reals = [
        (b if b.shape == a.shape else 0 * a, a, again, precision)
        for (b, a, again), precision in zip(streams, precisions, strict=True)
        if 0 not in a.shape
    ]
    if not reals:
        return xp.zeros(())
    changes = [_single(xp, xp.max(backend.sizes(a - b))) for b, a, *_ in reals]
    largest, errors = xp.max(xp.stack(changes)), []
    for (before, after, again, precision), change in zip(reals, changes, strict=True):
        size = xp.abs(after) + xp.abs(before)
        is_faint = size < xp.astype(change, size.dtype) * (
            0.01 / math.sqrt(_count(size))
        )
        noise = xp.astype(largest, size.dtype) * (16 * (max(precision) or 2.0**-23))
        excess = xp.abs(again - after) - xp.where(is_faint, 0, noise)
        is_fine = (excess <= 0) | ~(xp.abs(after) < math.inf)
        error = xp.max(xp.where(is_fine, 0, excess / (5 * size)))
        weight, own = precision.weight, precision.own
        if allowance.is_strict(own) and allowance.limit > least_drift(own):
            weight = allowance.limit / own
        errors.append(_single(xp, error) * weight)
    return xp.max(xp.stack(errors))


def dilutes(shape: Sequence[int], precision: Precision) -> bool:
    """Whether an array is so large or coarse that a misfit hides one element's error."""
    return precision.limit * math.sqrt(math.prod(shape)) > 1e-3


def absorption(
    backend: Counting, before: Array, after: Array, precision: Precision
) -> Array:
    """The error of an element that a step has raised far above all others.

    Its rounding is all that is left of its old value. A fingerprint sees that by itself
    unless the array `dilutes` it.
    """
    xp, peaks = backend.xp, []
    for reals in before, after:
        top = xp.max(sizes := backend.sizes(reals))
        peaks.append(xp.where(top > 0, top * _count(sizes) / xp.sum(sizes), 1))
    return _single(xp, precision.own * precision.weight * peaks[1] / (10 * peaks[0]))


def is_outgrown(xp: Any, usual: Array, largest: Array, bits: int) -> Array:
    """Whether an accumulator of so many `bits` may have lost an ordinary element's digits.

    Args:
        usual: The usual root of a stream at one time.
        largest: Its largest root at any time.
    """
    is_zero = usual <= xp.finfo(usual.dtype).smallest_normal
    return ~is_zero & (largest > usual * 2.0 ** ((bits - 18) / 2))


def largest_root(backend: Counting, reals: Array) -> Array:
    return backend.xp.max(_roots(backend, reals), initial=0)


def _single(xp: Any, x: Array) -> Array:
    return xp.astype(x, xp.float32, copy=False)


def _count(x: Array) -> int:
    return max(math.prod(x.shape), 1)


def _roots(backend: Counting, reals: Array) -> Array:
    """Their magnitudes, or zero for a zero and for what is not finite."""
    sizes = backend.sizes(reals)
    return backend.xp.where(sizes > 0, signed_roots(backend, sizes), 0)


def _edge(reals: Array, usual: Any) -> Any:
    """By chance, one in `count / 16` arrays has an element with so small a root."""
    return usual * min(4 / _count(reals), 1.0)
