"""Drift: the distance of a replay from its forward, relative to a size that is fair."""

import math
from collections.abc import Sequence
from typing import Any

from .._base.backend import Backend
from .._base.types import Array
from .sketch import Sketch, distance, size_in


def drift(
    backend: Backend, kept: Sketch, replayed: Array, largest: Array | None
) -> Array:
    """The relative error of a replay. Leading axes are batch axes.

    It is zero where an overflow leaves nothing to compare: the gradient then is not
    finite either, and loss scaling depends on seeing that rather than an exception.

    Args:
        kept: The forward's sketch.
        replayed: The replay's `projections`.
        largest: The size of the span's largest stream, for an array that was all zero.
            Without one, nothing is forgiven, as suits a replay that can be repaired.
    """
    xp = backend.xp
    size = size_in(backend, kept)
    gap = distance(backend, kept, replayed)
    forgiven = gap == 0
    if largest is not None:
        forgiven |= ~xp.isfinite(size) | ((kept.holes > 0) & xp.isnan(gap))
        size = xp.where(size > 0, size, xp.astype(largest, size.dtype))
    error = gap / size
    return xp.where(forgiven, 0.0, xp.where(xp.isnan(error), math.inf, error))


def evidence(errors: Sequence[Any], constants: int, *, exact: bool) -> list[Any]:
    """One step's errors, less what proves nothing. They are numbers or arrays.

    The last few are of `constants`, such as masks and indices, which the least noise
    can flip. They count if the first array came back bit for bit from an `exact` input,
    or if a quarter of their elements differ.
    """
    count, steady = len(errors) - constants, (errors[0] == 0) & exact
    return [*errors[:count], *(e * (steady | (e > 0.7)) for e in errors[count:])]
