"""Repairing drift: an inverse is a fast guess, and recomputation is the truth.

The backward undoes steps for as long as their sketches agree with the forward's. Where
one does not, it recomputes that step's input from the nearest kept state, and leaves
states on the way wherever it expects to need the next ones.

Every number here may be traced, so that a compiled loop follows the same rules.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.backend import Backend
from .._base.types import Array
from .._program.spans import Outline, Span
from .binomial import first_sweep, reaches, split


class Streak(NamedTuple):
    """How the inverse has fared.

    Attributes:
        good: How many steps it has undone since the last one that was recomputed.
        bad: How many steps in a row have been recomputed.
        held: For how many steps it held before it last failed.
        repairs: How many steps have been recomputed since it first failed.
    """

    good: Any = 0
    bad: Any = 0
    held: Any = 0
    repairs: Any = 0

    @property
    def tries(self) -> Any:
        """Whether the inverse gets the next step. It waits ever longer while it fails."""
        return self.bad & (self.bad - 1) == 0

    def after(self, xp: Any, worked: Any) -> "Streak":
        """Once the inverse has been tried."""
        return Streak(
            xp.where(worked, self.good + 1, self.good),
            xp.where(worked, 0, self.bad),
            xp.where(worked, self.held, self.good),
            self.repairs,
        )

    def recomputed(self, xp: Any, was_kept: Any) -> "Streak":
        """Once a step has been replayed from its true input."""
        repaired = (self.repairs > 0) | (was_kept ^ True)
        repairs = xp.where(repaired, self.repairs + 1, self.repairs)
        return Streak(0 * self.good, self.bad + 1, self.held, repairs)

    def stride(self, xp: Any, length: int, slots: int, gap: Any, free: Any) -> Any:
        """How far to advance before keeping a state, with `gap` of `length` steps to go.

        This is the binomial schedule, over runs as long as the inverse holds for. They
        are cut short, or an inverse that then got worse would meet a long one with no
        slot left.
        """
        run = xp.minimum(self.held + 1, math.isqrt(length))
        runs = (gap + run - 1) // run
        table = xp.asarray(reaches(length, slots, 2))
        return gap - (runs - split(xp, table, runs + 1, free)) * run


def quantities(backend: Backend, x: Array) -> list[Array]:
    """The parts of a stream that a repair judges on their own, besides the whole.

    A short axis often counts quantities of different sizes, and an error in a small one
    would not show beside the others.
    """
    if not backend.is_inexact(x) or not x.ndim:
        return []
    if 1 < x.shape[-1] <= 8:
        return backend.along(x, x.ndim - 1)
    return backend.along(x, 0) if 1 < x.shape[0] <= 4 else []


def in_fixed_parts(spans: Sequence[Span], steps: Sequence[Outline]) -> list[Span]:
    """`spans`, with those that repair cut up for a backend that cannot index its steps.

    A loop stands alone. Other steps are repaired a whole part at a time, so if they are
    one run, it is cut where `Checkpoint` would keep its states.
    """
    runs: list[Span] = []
    for span in spans:
        if not span.repairs:
            runs.append(span)
            continue
        loops = [i for i in range(span.start, span.stop) if steps[i].passes]
        cuts = sorted({span.start, span.stop, *loops, *(i + 1 for i in loops)})
        runs += (span._replace(start=a, stop=b) for a, b in itertools.pairwise(cuts))
    listed = [run for run in runs if run.repairs and not steps[run.start].passes]
    if len(listed) != 1:
        return runs
    ((_, start, stop, slots, *_),), at = listed, runs.index(listed[0])
    assert slots is not None
    lengths = first_sweep(stop - start, slots)[:-1]
    ends = [*itertools.accumulate(lengths, initial=start), stop]
    runs[at : at + 1] = (
        Span("invert", *pair, slots - i)
        for i, pair in enumerate(itertools.pairwise(ends))
    )
    return runs
