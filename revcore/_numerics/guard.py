"""The guard: what a replay must reproduce, how closely, and the error if it does not.

`sketch.py` has the measurement.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, final

from .._base.backend import Backend, framework_of, smallest_positive
from .._base.errors import Label, ReconstructionError
from .._base.state import Streams
from .._base.types import Array, Tree
from .grid import Accumulator, is_exact, read
from .sketch import largest_element, size_of

OnDrift: TypeAlias = Literal["raise", "nan", "ignore"]
Rebuilt: TypeAlias = Literal["exactly", "by inversion", "by recomputation"]


@final
@dataclass(frozen=True)
class Guard:
    """What to do about drift, and from what relative error on.

    Attributes:
        observer: If given, it is told each replay's error and tolerance instead.
    """

    on_drift: OnDrift = "raise"
    tolerance: float | None = None
    observer: Callable[[Label, float, float], None] | None = None

    def limit(self, backend: Backend, rebuilt: Rebuilt, seen: Iterable[Any]) -> float:
        """The relative error allowed in a span that has `seen` such arrays or specs.

        The default is well above rounding, and below what one changed token makes.
        """
        if self.tolerance is not None:
            return self.tolerance
        floats = filter(backend.is_inexact, seen)
        bits = min((backend.xp.finfo(x.dtype).bits for x in floats), default=32)
        if bits == 64:
            return 1e-6
        if rebuilt != "by inversion":
            return 3e-4  # The replay should be bit for bit, in any dtype.
        return 1e-3 if bits == 32 else 5e-2

    def judge(self, label: Label, rebuilt: Rebuilt, error: float, limit: float) -> None:
        """Raise if a replay's error is too large."""
        if self.observer is not None:
            self.observer(label, error, limit)
        elif error > limit:
            raise _drifted(label, rebuilt, error, limit)


def how_rebuilt(state: Streams) -> Rebuilt:
    """How reversal rebuilds a state like this one."""
    return "exactly" if is_exact(state) else "by inversion"


def guarded_arrays(
    backend: Backend, value: Tree, state: Streams, indices: Sequence[int]
) -> list[Array]:
    """What is sketched of one step: its branch's value, and the streams at `indices`."""
    arrays = list(filter(framework_of, backend.flatten(value)[0]))
    return arrays + [read(state[i]) for i in indices]


def scale_of(backend: Backend, state: Streams) -> Array:
    """Two sizes from a span's last state, by which to judge arrays that have little.

    The first is the largest stream's, for arrays that were all zero. It is not finite if
    the state is not. The second is the least that any array counts for. That is zero,
    unless a stream has outgrown its grid: then it comes back only to the rounding of its
    later size, which may be all there is of an early value, such as a pulse's tail.
    """
    streams = tuple(filter(backend.is_inexact, state)) or tuple(state)
    arrays = [backend.detach(read(stream)) for stream in streams]
    limits = [x.limit if type(x) is Accumulator else None for x in streams]
    return backend.fuse(_scale)(backend, arrays, limits)


def _scale(backend: Backend, arrays: list[Array], limits: list[Array | None]) -> Array:
    xp, sizes = backend.xp, [size_of(backend, x) for x in arrays]
    like = {"dtype": sizes[0].dtype, "device": backend.device_of(sizes[0])}
    stacked = xp.stack([xp.asarray(size, **like) for size in sizes])
    least = xp.zeros((), **like)
    for x, limit in zip(arrays, limits, strict=True):
        if limit is not None:
            outgrown = xp.astype(largest_element(backend, x), limit.dtype) > limit
            least = xp.where(outgrown, 2.0**-8 * smallest_positive(xp, stacked), least)
    return xp.stack([xp.max(stacked), least])


_REPLAY_ADVICE = (
    "A step must compute the same thing when it is replayed. Look for randomness from "
    "a private generator, NumPy or `random`; an attribute, a weight or a closed-over "
    "value that changed since the forward; a hook or a context that has been "
    "left; a lazy module's first call; or a kernel that is not deterministic."
)


def _drifted(
    label: Label, rebuilt: Rebuilt, error: float, limit: float
) -> ReconstructionError:
    """The error for a replay that is further from the forward than `limit`."""
    advice = {
        "exactly": (
            f"{_REPLAY_ADVICE} If it is a Rearrange, check its inverse. A stream that "
            "grows a millionfold, as by a mask of `finfo.min`, loses its earlier digits: "
            "add the mask after the steps, or pass `memory=Checkpoint()`."
        ),
        "by inversion": (
            "This segment is inverted in floating point, so either an inverse is wrong "
            "or rounding has built up. `Reverse(every=k)` keeps every k-th state, which "
            f"bounds the drift, and `every=1` inverts nothing. {_REPLAY_ADVICE}"
        ),
        "by recomputation": _REPLAY_ADVICE,
    }[rebuilt]
    return ReconstructionError(
        f"{label}: its replay differs from the forward by a relative "
        f"error of {error:.1e} (tolerance {limit:.0e}), so its gradients are wrong. "
        f"{advice} `revcore.check` shows every step's error, and `memory=Store()` needs "
        "no replay."
    )


def diverged(label: Label, difference: str) -> ReconstructionError:
    """The error for a replay that took another path than the forward."""
    return ReconstructionError(
        f"{label}: its replay {difference}. {_REPLAY_ADVICE} `memory=Store()` needs "
        "no replay."
    )


def overwritten(label: Label, what: str) -> ReconstructionError:
    """The error for something that a replay needs, and that was changed in place."""
    return ReconstructionError(
        f"{label}: {what} was modified by an inplace operation after the forward used "
        "it, so the gradients would be wrong. Run the backward before the optimiser's "
        "step, or change a copy."
    )
