"""Where to cut a computation that has no layers of its own, so that little is kept.

Each piece is recomputed from what earlier pieces hand to it. The peak is then all that is
handed on, plus the activations of the heaviest piece.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .binomial import first_sweep, repetitions

MOST_REPETITIONS = 4
"""Unrolled code is traced anew for each replay, so its program grows with this."""


class Life(NamedTuple):
    """An array: the operation that makes it, the last that reads it, and its size."""

    made: int
    last: int
    nbytes: int


class Cuts(NamedTuple):
    """Where each piece ends, the bytes that are handed on, and each piece's activations."""

    stops: list[int]
    kept: int
    work: list[int]

    @property
    def peak(self) -> int:
        return self.kept + max(self.work)


def best_cuts(
    work: Sequence[int], lives: Iterable[Life], *, finest: bool = False
) -> Cuts:
    """The cuts with the lowest peak, or else the best of those with the lightest pieces.

    Args:
        work: For each operation, the bytes that the backward keeps of it.

    Examples:
        >>> best_cuts([4] * 9, [Life(i, i + 1, 4) for i in range(8)]).stops
        [3, 6, 9]
    """
    lives = [life for life in lives if life.last > life.made]
    places = _narrows(len(work), lives)
    sums = np.cumsum([0, *work])[places]
    changes = defaultdict[int, list[tuple[int, int]]](list)
    for made, last, size in lives:
        first, end = np.searchsorted(places, [made, last], "right").tolist()
        if first < end:
            changes[first].append((first - 1, size))
            changes[end].append((first - 1, -size))
    best = Cuts([len(work)], 0, [int(sums[-1])])
    cap = max(int(np.diff(sums).max()), 1)
    while cap < best.peak:
        chosen, kept = _cheapest(sums, changes, cap)
        cuts = Cuts(places[chosen[1:]].tolist(), kept, np.diff(sums[chosen]).tolist())
        if finest:
            return cuts
        best = min(best, cuts, key=lambda cuts: cuts.peak)
        cap += cap // 4 + 1
    return best


def cuts_pay(total: int, peak: int) -> bool:
    """Whether a peak is low enough to be worth a replay, by sizes that are only a guide."""
    return 4 * peak <= 3 * total


def _narrows(count: int, lives: Sequence[Life]) -> np.ndarray:
    """Both ends, and the places between operations where the live bytes are least."""
    changes = np.zeros(count + 1, np.int64)
    for made, last, size in lives:
        changes[made + 1] += size
        changes[last + 1] -= size
    live = np.cumsum(changes)[1:-1]
    beside = np.concatenate([live[:1], live, live[-1:]])
    is_least = (live <= beside[:-2]) & (live <= beside[2:])
    return np.concatenate([[0], np.flatnonzero(is_least) + 1, [count]])


def _cheapest(
    sums: np.ndarray, changes: dict[int, list[tuple[int, int]]], cap: int
) -> tuple[list[int], int]:
    """The places that hand on least, with no piece above `cap`, and those bytes.

    An array counts once, for the piece that makes it, however many cuts it crosses.
    """
    live, kept = np.zeros((2, len(sums)), np.int64)
    before = [0] * len(sums)
    for stop, first in enumerate(np.searchsorted(sums, sums - cap)[1:], 1):
        for origin, size in changes.get(stop, ()):
            live[origin] += size
        totals = kept[first:stop] + np.cumsum(live[first:stop][::-1])[::-1]
        before[stop], kept[stop] = first + totals.argmin(), totals.min()
    chosen = [len(sums) - 1]
    while chosen[-1]:
        chosen.append(before[chosen[-1]])
    return chosen[::-1], int(kept[-1])


def within_reach(stops: Sequence[int], slots: int) -> list[int]:
    """As many of `stops` as so many slots can serve, with few replays of any piece."""
    count = len(stops)
    while repetitions(count, slots) > MOST_REPETITIONS:
        count -= 1
    return [stops[len(stops) * (i + 1) // count - 1] for i in range(count)]


def binomial_spans(count: int, slots: int) -> list[tuple[int, int, int]]:
    """All pieces but the last, in spans that are each recomputed with so many slots."""
    ends = itertools.accumulate(first_sweep(count, slots), initial=0)
    return [(*pair, slots - i) for i, pair in enumerate(itertools.pairwise(ends))]
