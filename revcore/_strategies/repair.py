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

from .._program.spans import Outline, Span
from .binomial import reaches, split

DRIFT_SLOTS = 4
"""How many states a span that drifts may keep by default, its input among them."""

RESERVED_SLOTS = 2
"""The same where a compiler reserves them for healthy runs too."""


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


def loops_apart(spans: Sequence[Span], steps: Sequence[Outline]) -> list[Span]:
    """`spans`, with each loop that has slots for repairs standing alone.

    A backend that cannot index its steps repairs such a loop pass by pass, and any other
    as a whole.
    """
    runs: list[Span] = []
    for span in spans:
        if span.mode != "invert" or span.slots is None:
            runs.append(span)
            continue
        loops = [i for i in range(span.start, span.stop) if steps[i].passes]
        cuts = sorted({span.start, span.stop, *loops, *(i + 1 for i in loops)})
        runs += (span._replace(start=a, stop=b) for a, b in itertools.pairwise(cuts))
    return runs
