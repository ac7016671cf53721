"""Drift: the distance of a replay from its forward, relative to a size that is fair."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.backend import Backend, smallest_positive
from .._base.state import Streams
from .._base.types import Array
from .grid import Accumulator, read
from .sketch import Sketch, distance, largest_element, size_in

# Undoing a sum leaves the rounding of its larger terms behind, however small the result.
_FAINT = 2.0**-8


class Scale(NamedTuple):
    """What the ends of a span say of how to judge its replays.

    Attributes:
        largest: The size of its largest stream, for arrays that were all zero.
        least: The least that any array counts for.
        holes: How many elements of its last state are not finite.
        lossy: Whether some became so on the way. No inverse brings those back.
    """

    largest: Array
    least: Array
    holes: Array
    lossy: Array


def scale_of(
    backend: Backend,
    last: Sketch,
    holes_before: Any = math.inf,
    state: Streams | None = None,
) -> Scale:
    """From the stacked sketches of a span's last state.

    Args:
        holes_before: Those of its first state, if the span is inverted.
        state: The last state, if it may have outgrown its grid. A stream then comes back
            only to the rounding of its later size, which may be all there is of an early
            value, such as a pulse's tail.
    """
    xp, sizes, holes = backend.xp, size_in(backend, last), backend.xp.sum(last.holes)
    least = xp.zeros_like(holes)
    for stream in state or ():
        if type(stream) is Accumulator:
            top = largest_element(backend, backend.detach(read(stream)))
            outgrown = xp.astype(top, stream.limit.dtype) > stream.limit
            least = xp.where(outgrown, _FAINT * smallest_positive(xp, sizes), least)
    return Scale(xp.max(sizes), least, holes, holes > holes_before)


def floor_of(backend: Backend, sizes: Array) -> Array:
    """The least that an array counts for, given the `sizes` of its like along the way.

    They are taken at their upper quartile, which neither a quiet start nor a spike moves.
    """
    return _FAINT * backend.xp.sort(sizes)[3 * sizes.shape[0] // 4]


def drift(
    backend: Backend, kept: Sketch, replayed: Array, scale: Scale | None
) -> Array:
    """The relative error of a replay. Leading axes are batch axes.

    It is zero where an overflow leaves nothing to compare: the gradient then is not
    finite either, and loss scaling depends on seeing that rather than an exception.

    Args:
        kept: The forward's sketch.
        replayed: The replay's `projections`.
        scale: Without one, nothing is forgiven, as suits a replay that can be repaired.
    """
    xp, size, gap = (
        backend.xp,
        size_in(backend, kept),
        distance(backend, kept, replayed),
    )
    forgiven = gap == 0
    if scale is not None:
        forgiven |= ~xp.isfinite(size) | xp.where(
            kept.holes > 0, xp.isnan(gap), scale.lossy
        )
        largest, least = (xp.astype(x, size.dtype) for x in scale[:2])
        size = xp.where(size > 0, xp.maximum(size, least), largest)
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
