"""Comparing a guess with the forward, by `revcore._numerics.fingerprint`.

The terms are projected as integers that wrap around. Those sums are exact in any order, and
XLA takes all of them in the one loop that also makes the terms.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from revcore._base.types import Array
from revcore._numerics import fingerprint as formulas
from revcore._numerics.fingerprint import Precision, Scale
from revcore._numerics.grid import Accumulator, read
from revcore._numerics.guard import Allowance
from revcore._numerics.sketch import as_reals, scrambled

from .. import _arrays
from .._arrays import bits, reduced

_PROJECTIONS = 4
_WEIGHT = 8  # The mean size of a weight.
_UNITS = 128  # In a tolerance.
_MOST = 2**31 - 1
_FEWEST = 2**12  # Elements, for a shortcut to be worth its code.


class Fingerprint(NamedTuple):
    """What the forward keeps of a stream.

    Attributes:
        scale: Its `Scale`, or only its usual root if its terms are its bits.
    """

    projections: Array
    scale: Array

    @property
    def usual(self) -> Array:
        return self.scale[..., 0]


class ExactFingerprint(Fingerprint):
    """That of an accumulator, whose `scale` ends with its largest root."""

    @property
    def largest(self) -> Array:
        return self.scale[..., -1]


class _Gauge(NamedTuple):
    """How a stream is measured.

    Attributes:
        is_literal: Whether its terms are its bits, so that each element must have its own
            digits right. An exact stream can meet that, and if it is small, then finding
            its scale first would take longer than its step.
        in_loop: Whether its step is the body of a loop. In a list each step has its own
            code, and a shortcut would add more to the compiler's time than it saves.
    """

    precision: Precision
    tolerance: float
    is_exact: bool
    is_literal: bool
    in_loop: bool

    @classmethod
    def of(
        cls, stream: Accumulator | Array, eps: float, tolerance: float, in_loop: bool
    ) -> "_Gauge":
        x, is_exact = read(stream), type(stream) is Accumulator
        is_small = 0 < max(tolerance, 1e-5) * math.sqrt(x.size) <= 1e-3
        is_literal = is_exact and x.dtype == jnp.float32 and is_small
        precision = Precision.of(_arrays, x, eps)
        return cls(precision, tolerance, is_exact, is_literal, in_loop)

    def unit(self, reals: Array) -> float:
        """The error that moves an element's integer by one."""
        eps = float(jnp.finfo(reals.dtype).eps)
        return eps if self.is_literal else min(max(self.tolerance, eps), 1) / _UNITS


def fingerprint(
    stream: Accumulator | Array, eps: float, tolerance: float, in_loop: bool
) -> Fingerprint:
    """Of a stream that a step reads, which computes with this `eps`."""
    gauge = _Gauge.of(stream, eps, tolerance, in_loop)
    kind = ExactFingerprint if gauge.is_exact else Fingerprint
    return kind(*_fingerprint(lax.stop_gradient(read(stream)), gauge))


def misfit(
    stream: Accumulator | Array,
    kept: Fingerprint,
    eps: float,
    tolerance: float,
    in_loop: bool,
) -> Array:
    gauge = _Gauge.of(stream, eps, tolerance, in_loop)
    return _misfit(lax.stop_gradient(read(stream)), kept, gauge)


@partial(jax.jit, static_argnums=(1, 2))
def mismatch(
    streams: Sequence[Sequence[Array]], eps: float, allowance: Allowance
) -> Array:
    reals = [[as_reals(_arrays, x) for x in own] for own in streams]
    precisions = [Precision.of(_arrays, own[1], eps) for own in streams]
    return formulas.mismatch(_arrays, reals, precisions, allowance).astype(jnp.float32)


@jax.jit
def largest_root(x: Array) -> Array:
    return formulas.largest_root(_arrays, as_reals(_arrays, x))


@partial(jax.jit, static_argnums=1)
def _fingerprint(x: Array, gauge: _Gauge) -> tuple[Array, Array]:
    reals = as_reals(_arrays, x)
    if gauge.is_literal:
        return _literal_fingerprint(reals)
    usual = formulas.usual_root(_arrays, reals)
    projected, small = _projected(reals, usual, None, gauge)
    largest = [largest_root(reals)] if gauge.is_exact else []
    return projected, jnp.stack([usual, small, *largest])


def _literal_fingerprint(reals: Array) -> tuple[Array, Array]:
    """Its usual root is the geometric mean, for which integers will do."""
    sizes = bits(_arrays.sizes(reals))
    *projected, exponents, count, largest = reduced(
        [*_weighted(_literally(reals), 0), sizes >> 23, jnp.sign(sizes)], [sizes]
    )
    usual = exponents // jnp.maximum(count, 1) << 23
    ends = jnp.stack([usual, largest]).view(jnp.float32)
    return jnp.stack(projected), jnp.sqrt(ends)


@partial(jax.jit, static_argnums=2)
def _misfit(x: Array, kept: Fingerprint, gauge: _Gauge) -> Array:
    reals = as_reals(_arrays, x)
    if gauge.is_literal:
        seen = jnp.stack(reduced(_weighted(_literally(reals), 0)))
    else:
        seen, _ = _projected(reals, kept.usual, kept.scale[1], gauge)
    gaps = jnp.abs((seen - kept.projections).astype(jnp.float32))
    count = _PROJECTIONS * _WEIGHT * math.sqrt(max(reals.size, 1))
    return jnp.sum(gaps) * (gauge.unit(reals) * gauge.precision.weight / count)


def _projected(
    reals: Array, usual: Array, small: Array | None, gauge: _Gauge
) -> tuple[Array, Array]:
    """The projections of the terms; and `small`, which is counted unless it is given."""

    def weighing_each() -> tuple[Array, Array]:
        scale = (
            formulas.scale_of(_arrays, reals, usual)
            if small is None
            else Scale(usual, small)
        )
        weighted = _weighted(_integers(reals, scale, gauge), scale.small)
        return jnp.stack(reduced(weighted)), scale.small

    def as_ordinary() -> Any:
        roots, gain = (
            formulas.signed_roots(_arrays, reals),
            2 / usual / gauge.unit(reals),
        )
        own = (usual < 0).astype(reals.dtype) if small is None else small
        sizes = bits(jnp.abs(roots))
        *projected, most, least = reduced(
            _weighted((roots * gain).astype(jnp.int32), own), [sizes, _MOST - sizes]
        )
        most, least = most.view(reals.dtype), (_MOST - least).view(reals.dtype)
        fits = formulas.is_ordinary(reals, least, most, usual) & (most * gain < _MOST)
        return lax.cond(fits, lambda: (jnp.stack(projected), own), weighing_each)

    pays = gauge.in_loop and reals.dtype == jnp.float32 and reals.size >= _FEWEST
    if not pays or _arrays.is_on_mesh(reals):
        return weighing_each()
    # An accelerator would wait for the condition.
    return cast(
        tuple[Array, Array],
        lax.platform_dependent(cpu=as_ordinary, default=weighing_each),
    )


def _literally(reals: Array) -> Array:
    sizes = bits(jnp.abs(reals))
    return jnp.where(jnp.isfinite(reals), jnp.where(reals < 0, -sizes, sizes), _MOST)


def _integers(reals: Array, scale: Scale, gauge: _Gauge) -> Array:
    """Its terms in whole units, modulo 2^32."""
    units = formulas.terms(_arrays, reals, scale, gauge.precision) / gauge.unit(reals)
    rest = units - 2.0**32 * lax.round(
        units * 2.0**-32, lax.RoundingMethod.TO_NEAREST_EVEN
    )
    # Only a wrong guess is so large that no rest is left of it.
    is_lost = ~(jnp.abs(units) < 2.0**31 / jnp.finfo(reals.dtype).eps)
    return jnp.where(is_lost, 0x2C1B3C6D, rest.astype(jnp.int32))


def _weighted(integers: Array, seed: Array | int) -> list[Array]:
    """For each projection, the integers times odd numbers from -15 to 15.

    Unless the `seed` is traced, XLA keeps those as constants of the integers' size.
    """
    hashes = 2 * jnp.asarray(seed).astype(jnp.int32) + 0x297A2D39
    for axis, length in enumerate(integers.shape):
        # A literal compiles and runs faster, but every device holds all of it.
        indices = (np if length <= 2**16 else jnp).arange(length, dtype=np.int32)
        own = scrambled(indices + (axis + 1) * 0x1234567) | 1
        hashes = hashes * jnp.reshape(own, (length, *[1] * (integers.ndim - 1 - axis)))
    return [integers * (hashes << 5 * k >> 27 | 1) for k in range(_PROJECTIONS)]
