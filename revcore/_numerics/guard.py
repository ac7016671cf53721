"""The guard: what a replay must reproduce, how closely, and the error if it does not.

`sketch.py` and `drift.py` have the measurement.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, final

from .._base.backend import Backend
from .._base.errors import Label, ReconstructionError

OnDrift: TypeAlias = Literal["raise", "nan", "ignore"]


_SINGLE = 2.0**-23


@final
@dataclass(slots=True)
class Noise:
    """What decides how far a span's replays may fairly be from its forward.

    Attributes:
        eps: Of the coarsest precision that its steps compute in.
        depth: How many steps it has.
        branches: Whether it has any. A layer's output is mostly its input, which dilutes
            noise and faults alike.
        finest: If not zero, the `eps` that its inverses are held to instead.
    """

    eps: float = 0.0
    depth: int = 0
    branches: bool = True
    finest: float = 0.0

    @property
    def held_to(self) -> float:
        """The `eps` that its inverses are held to."""
        return self.finest or self.eps

    def include(self, eps: float, finest: float) -> None:
        """Take in the precisions of one more step."""
        self.eps = max(self.eps, eps)
        self.finest = min(self.finest or finest, finest or self.finest)


class Allowance(NamedTuple):
    """How far a state that a span has rebuilt may be from the forward's.

    Attributes:
        limit: The `repair_limit`.
        share: The part of a limit for 32 or 64 bits that one rounding in each step
            explains. It is `None` if the limit is the user's own.
    """

    limit: float
    share: float | None = None

    def is_strict(self, own: float) -> bool:
        """Whether an array with this `eps` may be held to less than the limit."""
        return self.share is not None and 0 < own <= _SINGLE

    @property
    def for_kinks(self) -> float:
        """The part of the limit up to which rounding explains crossings of a kink."""
        return (self.limit <= least_drift(_SINGLE) and self.share) or 1.0


@final
@dataclass(frozen=True)
class Guard:
    """What to do about drift, and from what relative error on.

    Attributes:
        observer: If given, it is told each replay's error and tolerance instead.
        on_repair: If given, it is told how many steps of a span were repaired.
    """

    on_drift: OnDrift = "raise"
    tolerance: float | None = None
    observer: Callable[[Label, float, float], None] | None = None
    on_repair: Callable[[int], None] | None = None

    def limit(self, noise: Noise) -> float:
        """The relative error allowed in a replay from the true input.

        The default is above the noise of kernels that sum in any order, which builds up
        as a random walk does. In 32 bits it is below what one changed token makes.
        """
        if self.tolerance is not None:
            return self.tolerance
        eps = noise.eps or _SINGLE
        if eps < _SINGLE:
            return 1e-6
        roundings = (2 if noise.branches else 1) + math.sqrt(min(noise.depth, 100)) / 2
        return max(3e-4, min(eps * roundings, 0.25))

    def repair_limit(self, noise: Noise) -> float:
        """From what error on a rebuilt state is recomputed: a plain loop's rounding."""
        if self.tolerance is not None:
            return self.tolerance
        eps = noise.held_to
        walk = eps * 0.42 * math.sqrt(min(noise.depth, 100))
        return max(least_drift(eps), min(walk, 0.25))

    def finest(
        self, backend: Backend, eps: float, state: Iterable[Any], aux: Iterable[Any]
    ) -> float:
        """The `Noise.finest` of a step that computes with this `eps`.

        If a coarse stream or side output explains that `eps`, then the finer streams may
        never have met it. So each stream is held to its own precision.
        """
        own = {coarsest(backend, [x]) for x in state} - {0.0}
        given = max([*own, coarsest(backend, aux)])
        is_mixed = own and min(own) < given >= eps and self.tolerance is None
        return min(own) if is_mixed else 0.0

    def allowance(self, noise: Noise) -> Allowance:
        share = _SINGLE / 2 * math.sqrt(noise.depth) / least_drift(_SINGLE)
        is_default = self.tolerance is None
        return Allowance(
            self.repair_limit(noise), min(share, 1.0) if is_default else None
        )

    def judge(self, label: Label, error: float, limit: float) -> None:
        """Raise if a replay's error is too large."""
        if self.observer is not None:
            self.observer(label, error, limit)
        elif error > limit:
            raise _drifted(label, error, limit)


def least_drift(eps: float) -> float:
    """The relative error that rounding explains in a rebuilt state at any depth."""
    return 1e-12 if 0 < eps < _SINGLE else max(1.25 * eps, 1e-5)


def coarsest(backend: Backend, seen: Iterable[Any]) -> float:
    """The largest `eps` among arrays, or anything else with a dtype."""
    floats = filter(backend.is_inexact, seen)
    return max((float(backend.xp.finfo(x.dtype).eps) for x in floats), default=0.0)


_REPLAY_ADVICE = (
    "A step must compute the same thing when it is replayed. Look for randomness from "
    "NumPy or `random`; an attribute, a weight or a closed-over value that changed "
    "since the forward; a context that has been left, which "
    "`replay_context=` can enter again; a lazy module's first call; or a kernel "
    "that is not deterministic."
)


def _drifted(label: Label, error: float, limit: float) -> ReconstructionError:
    """The error for a replay that is further from the forward than `limit`."""
    return ReconstructionError(
        f"{label}: its replay differs from the forward by a relative "
        f"error of {error:.1e} (tolerance {limit:.0e}), so its gradients are wrong. "
        f"{_REPLAY_ADVICE} `revcore.check` shows every step's error, and "
        "`memory=Store()` needs no replay."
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
