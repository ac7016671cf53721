"""The guard: a few bytes from the forward, which the backward must reproduce.

A sketch of an array is four pseudo-random projections of it. Changing the array by `d`
moves each of them by about `|d|`, wherever in the array the change falls, so two
sketches tell the relative error between two arrays that never existed together. One
changed token in a million moves them by 1e-3 of the array's norm, and float32 noise by
1e-7.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, final

from .._base.backend import Backend, framework_of, widened
from .._base.errors import Label, ReconstructionError
from .._base.state import streams
from .._base.types import Array, State, Tree
from .grid import Accumulator, read

OnDrift: TypeAlias = Literal["raise", "nan", "ignore"]
Rebuilt: TypeAlias = Literal["exactly", "by inversion", "by recomputation"]

_PROJECTIONS = 4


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

    def limit(self, backend: Backend, rebuilt: Rebuilt, dtypes: Iterable[Any]) -> float:
        """The relative error allowed in a span whose guarded arrays have `dtypes`.

        The default is well above rounding, and below what one changed token makes.
        """
        if self.tolerance is not None:
            return self.tolerance
        bits = min((backend.xp.finfo(dtype).bits for dtype in dtypes), default=64)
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


def how_rebuilt(state: State) -> Rebuilt:
    """How reversal rebuilds a state like this one."""
    exact = isinstance(streams(state)[0], Accumulator)
    return "exactly" if exact else "by inversion"


def guarded_arrays(
    backend: Backend, value: Tree, state: State, indices: Sequence[int]
) -> list[Array]:
    """What is sketched of one step: its branch's value, and the streams at `indices`."""
    leaves = filter(framework_of, backend.flatten(value)[0])
    arrays = [x for x in leaves if backend.xp.isdtype(x.dtype, "real floating")]
    arrays += [read(streams(state)[i]) for i in indices]
    return [backend.detach(x) for x in arrays]


def sketch(backend: Backend, x: Array) -> Array:
    """The projections of `x`."""
    return _project(backend, widened(backend.xp, x))


def forward_sketch(backend: Backend, x: Array) -> Array:
    """What the forward keeps of `x`: its projections, and then its norm."""
    xp = backend.xp
    x = widened(xp, x)
    return xp.concat([_project(backend, x), xp.linalg.vector_norm(x)[None]])


def state_norm(backend: Backend, state: State) -> Array:
    """The size of a span's last state. It is not finite if that state is not."""
    measure = backend.fuse(forward_sketch)
    arrays = (backend.detach(read(stream)) for stream in streams(state))
    return largest(backend, [measure(backend, x) for x in arrays])


def largest(backend: Backend, sketches: Sequence[Array]) -> Array:
    """The size of the largest of the arrays that these describe."""
    xp = backend.xp
    return xp.max(_size(xp, xp.stack(sketches)))


def drift(backend: Backend, kept: Array, replayed: Array, scale: Array) -> Array:
    """The relative error of a replay. Leading axes are batch axes.

    It is zero where the forward was not finite: the gradient then is not finite either,
    and loss scaling depends on seeing that rather than an exception.

    Args:
        backend: Whose arrays these are.
        kept: The forward's `forward_sketch`.
        replayed: The backward's `sketch`.
        scale: The span's `state_norm`, for arrays that were all zero.
    """
    xp = backend.xp
    size = _size(xp, kept)
    gap = xp.mean(xp.abs(replayed - kept[..., :_PROJECTIONS]), axis=-1)
    error = gap / xp.where(size > 0, size, scale)
    error = xp.where(xp.isnan(error), math.inf, error)
    return xp.where(xp.isfinite(size) & xp.isfinite(scale) & (gap != 0), error, 0.0)


def _size(xp: Any, kept: Array) -> Array:
    """The norm, or the projections' estimate of it if its squares left the range."""
    norm = kept[..., _PROJECTIONS]
    estimate = xp.max(xp.abs(kept[..., :_PROJECTIONS]), axis=-1)
    return xp.where(xp.isfinite(norm) & (norm > estimate / 8), norm, estimate)


def _project(backend: Backend, x: Array) -> Array:
    """Project `x` as a matrix whose probes are much smaller than it is.

    Any axis may be sharded, and merging or cutting one would gather it.
    """
    x = x if x.ndim else x[None]
    axis = x.ndim - 1
    while axis and math.prod(x.shape[axis:]) < 32:
        axis -= 1
    if math.prod(x.shape[:axis]) >= 32 or math.prod(x.shape[axis:]) <= 2**12:
        return backend.project(x, axis, _probes)
    # A few long rows. Split off an axis that takes the shards, and fold what is left.
    shards = math.gcd(x.shape[axis], backend.most_shards())
    if shards > 1:
        x, axis = _split(backend, x, axis, x.shape[axis] // shards), axis + 1
    block = 256 // math.prod(x.shape[axis + 1 :])
    whole, front = x.shape[axis] // block * block, (slice(None),) * axis
    folded = _split(backend, x[*front, :whole], axis, block)
    total = backend.project(folded, axis + 1, _probes)
    if whole == x.shape[axis]:
        return total
    return total + backend.project(x[*front, whole:], axis, _probes)


def _split(backend: Backend, x: Array, axis: int, inner: int) -> Array:
    shape = *x.shape[:axis], x.shape[axis] // inner, inner, *x.shape[axis + 1 :]
    return backend.xp.reshape(x, shape)


def _probes(xp: Any, count: int, side: int, dtype: Any, device: Any) -> Array:
    """Weights of random sign and a size from 0.5 to 1.5, which use no generator."""
    bits = xp.arange(_PROJECTIONS * count, dtype=xp.int32, device=device)
    bits += (2 - side) * 0x1234567
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * factor
    size = xp.astype((bits >> 12) & 0xFFFF, dtype) * 2.0**-16 + 0.5
    return xp.reshape(xp.where(bits < 0, -size, size), (_PROJECTIONS, count))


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
            f"{_REPLAY_ADVICE} If it is a Rearrange, check its inverse. If the streams "
            "outgrow the grid's range, pass a coarser `exact=`."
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
