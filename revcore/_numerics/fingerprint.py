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
from typing import Any

from .._base.backend import Backend
from .._base.types import Array
from .guard import least_drift
from .sketch import Sketch, as_reals, sketcher

# An odd factor, so that the integers' wrapping is unrelated to powers of two.
_TURNS = 363


def fingerprint(backend: Backend, x: Array, eps: float) -> Sketch:
    """The projections of `x`, and in place of a norm its elements' usual root.

    Args:
        eps: Of the coarsest precision that its step computes in.
    """
    xp = backend.xp
    reals = as_reals(backend, x)
    roots = _roots(xp, reals)
    usual = xp.sum(roots) / max(math.prod(roots.shape), 1)
    usual = usual + xp.finfo(roots.dtype).smallest_normal
    return Sketch(_projected(backend, x, reals, roots, usual, eps), usual)


def misfit(backend: Backend, x: Array, kept: Sketch, eps: float) -> Array:
    """About the relative error of each element of `x`. It may be NaN."""
    xp = backend.xp
    reals = as_reals(backend, x)
    usual = xp.astype(kept.norm, reals.dtype, copy=False)
    seen = _projected(backend, x, reals, _roots(xp, reals), usual, eps)
    gaps = xp.abs(seen - kept.projections[: seen.shape[0]])
    return xp.sum(gaps) / (seen.shape[0] * math.sqrt(max(math.prod(reals.shape), 1)))


def _roots(xp: Any, reals: Array) -> Array:
    sizes = xp.abs(reals)
    return xp.sqrt(xp.where(sizes < math.inf, sizes, 0))


def _projected(
    backend: Backend, x: Array, reals: Array, roots: Array, usual: Array, eps: float
) -> Array:
    xp, count = backend.xp, max(math.prod(reals.shape), 1)
    own = float(xp.finfo(x.dtype).eps) if backend.is_inexact(x) else 0.0
    limit = least_drift(max(eps, own))
    # By chance, one array in `count / 16` has an element with so small a root.
    edge = usual * min(4 / count, 1.0)
    octaves = backend.bits(edge) - backend.bits(xp.minimum(roots, edge))
    # A triangle wave of the logarithm, which keeps all its digits and stays bounded.
    wave = xp.abs(xp.astype(octaves * _TURNS, reals.dtype))
    height = 2.0 ** (-60 if reals.dtype == xp.float64 else -31) * max(limit / 1e-5, 1)
    terms = xp.copysign(roots * (2 / usual) + wave * height, reals)
    chance = count * own / 2
    zero = limit * math.sqrt(count) * (8 if chance < 2e-3 else (4 + 4 * chance) ** -0.5)
    others = xp.where(reals == 0, xp.asarray(zero, dtype=reals.dtype), -1.0)
    return sketcher(backend, reals)(xp.where(roots > 0, terms, others))
