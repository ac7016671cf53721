"""Fingerprints: a few numbers by which to tell whether an inverse has rebuilt an array.

A sketch cannot see a small element beside large ones. A fingerprint projects, in place of
each element, a number that depends on how small it is among the others:

- An ordinary element counts by its square root. So one that has come near zero by
  cancellation, where the plain loop has few digits too, may be off by much of its size.
- One that is smaller than chance explains must have its own digits right.
- A zero must come back as a zero. In a large array cancellation makes a few, and so a few
  may not.
"""

import math
from collections.abc import Sequence
from typing import Any

from .._base.backend import Backend
from .._base.types import Array
from .guard import least_drift
from .sketch import Sketch, as_reals, sketcher

# An odd factor, so that the integers' wrapping is unrelated to powers of two.
_TURNS = 363


def fingerprint(backend: Backend, x: Array, eps: float) -> Sketch:
    """Four projections, a count of the small elements, and for a norm the usual root.

    Args:
        eps: Of the coarsest precision that its step computes in.
    """
    xp = backend.xp
    reals = as_reals(backend, x)
    roots = _roots(xp, reals)
    usual = xp.sum(roots) / _count(reals) + xp.finfo(roots.dtype).smallest_normal
    is_small = (roots > 0) & (roots < _edge(reals, usual))
    small = xp.sum(xp.astype(is_small, roots.dtype))
    projected = _projected(backend, x, reals, roots, (usual, small), eps)
    return Sketch(xp.concat([projected, small[None]]), usual)


def misfit(backend: Backend, x: Array, kept: Sketch, eps: float) -> Array:
    """About the relative error of each element of `x`. It may be NaN."""
    xp = backend.xp
    reals = as_reals(backend, x)
    sizes = [xp.astype(y, reals.dtype, copy=False) for y in (kept.norm, kept.holes)]
    seen = _projected(backend, x, reals, _roots(xp, reals), sizes, eps)
    gaps = xp.abs(seen - kept.projections[: seen.shape[0]])
    return xp.sum(gaps) / (seen.shape[0] * math.sqrt(_count(reals)))


def mismatch(backend: Backend, streams: Sequence[Sequence[Array]], eps: float) -> Array:
    """The same, from what a step makes of the input that was rebuilt.

    This sees one element for which an inverse is mistaken, however many others there are.
    It forgives the rounding of the step's largest change, except in an element that stays
    smaller than chance explains.

    Args:
        streams: For each, the rebuilt input, the output, and the output of that input.
    """
    xp = backend.xp
    reals = [
        [as_reals(backend, x) for x in own] for own in streams if 0 not in own[1].shape
    ]
    if not reals:
        return xp.zeros(())
    reals = [[b if b.shape == a.shape else 0 * a, a, again] for b, a, again in reals]
    changes = [_single(xp, xp.max(_sizes(xp, a - b))) for b, a, _ in reals]
    largest, errors = xp.max(xp.stack(changes)), []
    for (before, after, again), change in zip(reals, changes, strict=True):
        size = xp.abs(after) + xp.abs(before)
        is_faint = size < xp.astype(change, size.dtype) * (
            0.01 / math.sqrt(_count(size))
        )
        noise = xp.astype(largest, size.dtype) * (16 * (eps or 2.0**-23))
        excess = xp.abs(again - after) - xp.where(is_faint, 0, noise)
        is_fine = (excess <= 0) | ~(xp.abs(after) < math.inf)
        errors.append(_single(xp, xp.max(xp.where(is_fine, 0, excess / (5 * size)))))
    return xp.max(xp.stack(errors))


def absorption(
    backend: Backend, before: Array, after: Array, eps: float
) -> list[Array]:
    """The error of an element that a step has raised far above all others, if that counts.

    Its rounding is all that is left of its old value. A fingerprint sees that by itself
    unless the array is large or coarse.
    """
    xp = backend.xp
    if not backend.is_inexact(before) or before.shape != after.shape:
        return []
    own = float(xp.finfo(before.dtype).eps)
    if least_drift(max(eps, own)) * math.sqrt(math.prod(before.shape)) <= 1e-3:
        return []
    peaks = []
    for x in before, after:
        sizes = _sizes(xp, as_reals(backend, x))
        top = xp.max(sizes)
        peaks.append(xp.where(top > 0, top / xp.mean(sizes), 1))
    return [_single(xp, own * peaks[1] / (10 * peaks[0]))]


def largest_root(backend: Backend, x: Array) -> Array:
    return backend.xp.max(_roots(backend.xp, as_reals(backend, x)), initial=0)


def is_outgrown(backend: Backend, kept: Sketch, largest: Array, bits: int) -> Array:
    """Whether an accumulator of so many `bits` may have lost an ordinary element's digits.

    Args:
        kept: The fingerprint of a stream at one time.
        largest: Its `largest_root` at any time.
    """
    usual = kept.norm
    is_zero = usual <= backend.xp.finfo(usual.dtype).smallest_normal
    return ~is_zero & (largest > usual * 2.0 ** ((bits - 18) / 2))


def _single(xp: Any, x: Array) -> Array:
    return xp.astype(x, xp.float32, copy=False)


def _count(x: Array) -> int:
    return max(math.prod(x.shape), 1)


def _sizes(xp: Any, reals: Array) -> Array:
    sizes = xp.abs(reals)
    return xp.where(sizes < math.inf, sizes, 0)


def _roots(xp: Any, reals: Array) -> Array:
    return xp.sqrt(_sizes(xp, reals))


def _edge(reals: Array, usual: Array) -> Array:
    """By chance, one in `count / 16` arrays has an element with so small a root."""
    return usual * min(4 / _count(reals), 1.0)


def _projected(
    backend: Backend,
    x: Array,
    reals: Array,
    roots: Array,
    sizes: Sequence[Array],
    eps: float,
) -> Array:
    xp, count = backend.xp, _count(reals)
    usual, small = sizes
    own = float(xp.finfo(x.dtype).eps) if backend.is_inexact(x) else 0.0
    limit = least_drift(max(eps, own))
    edge = _edge(reals, usual)
    octaves = backend.bits(edge) - backend.bits(xp.minimum(roots, edge))
    # A triangle wave of the logarithm, which keeps all its digits and stays bounded.
    wave = xp.abs(xp.astype(octaves * _TURNS, reals.dtype))
    height = 2.0 ** (-63 if reals.dtype == xp.float64 else -31) * max(limit / 1e-5, 1)
    # However few they are, the small elements count for as much as all the others.
    weight = height * xp.sqrt(count / (small + 1))
    terms = xp.copysign(roots * (2 / usual) + wave * weight, reals)
    chance = count * own / 2
    zero = limit * math.sqrt(count) * (8 if chance < 2e-3 else (4 + 4 * chance) ** -0.5)
    others = xp.where(reals == 0, xp.full_like(usual, zero), -1.0)
    return sketcher(backend, reals)(xp.where(roots > 0, terms, others))
