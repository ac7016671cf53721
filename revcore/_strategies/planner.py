"""The fastest spans that fit a budget.

Spans run left to right, and each holds some bytes until its backward, so a plan is a
knapsack with an order. We sweep the steps once, carrying partial plans:

- a *closed* one ends at the current step, and is the bytes that it holds and its cost;
- an *open* one is inside a recomputed or inverted span, which costs the same per step
  wherever it ends, and may run on until its `limit`.

Short lists keep every partial plan that no other beats, so the result is the best.
Long lists keep the most promising in each band of bytes. Only when no such plan fits
are steps recomputed more than once, on the binomial schedule.

An inverse may fail, so its span holds its input too. One that rounds has all the slots that
fit to repair itself with.

Nothing here depends on timing, so processes with equal shapes reach equal plans.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, final

import numpy as np

from .._base.sizes import format_size
from .._program.spans import Passes, Span
from .binomial import repetitions
from .costs import Footprint, Profile, footprint, peak

Table: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]

_BANDS = 192
_HELD, _COST, _PARENT, _LIMIT, _START, _INVERTS = range(6)


@functools.lru_cache(maxsize=256)
def best_spans(
    profiles: tuple[Profile, ...], budget: int, most_repetitions: float = math.inf
) -> tuple[Span, ...] | None:
    """The fastest plan within `budget`, or `None`."""
    everything = (Span("keep", 0, len(profiles)),) if profiles else ()
    if peak(profiles, everything) <= budget:
        return everything
    chain, spans = _Chain(profiles), None
    if chain.least[0] <= budget:
        spans = _with_repairs(profiles, _Sweep(chain, budget).run(), budget)
        if all(_repetitions(profiles, span) <= most_repetitions for span in spans):
            return spans
    plans = _binomial_plans(profiles, most_repetitions)
    return next((plan for plan in plans if peak(profiles, plan) <= budget), spans)


def _with_repairs(
    profiles: Sequence[Profile], spans: Sequence[Span], budget: int
) -> tuple[Span, ...]:
    """`spans`, with slots for each that may drift."""
    held, new = 0, []
    for span in _merged(spans):
        own = profiles[span.start : span.stop]
        if span.mode == "invert" and own[0].drifts:
            spare = budget - held - footprint(profiles, span._replace(slots=1)).need
            most = math.isqrt(sum(p.passes or 1 for p in own)) + 1
            slots = 1 + spare // max(1, *(p.state for p in own))
            span = span._replace(slots=min(slots, 2 * most))
        held += footprint(profiles, span).held
        new.append(span)
    return tuple(new)


def _repetitions(profiles: Sequence[Profile], span: Span) -> int:
    """How often a repair may advance one step that stands outside a loop."""
    listed = sum(not p.passes for p in profiles[span.start : span.stop])
    return repetitions(listed, span.slots) if listed and span.slots else 0


def least_budget(
    profiles: tuple[Profile, ...], most_repetitions: float = math.inf
) -> int:
    """The smallest budget for which `best_spans` has a plan."""
    plans = list(_binomial_plans(profiles, most_repetitions))[-1:]
    return int(
        min([_Chain(profiles).least[0], *(peak(profiles, plan) for plan in plans)])
    )


def too_small(budget: int, least: int) -> ValueError:
    """The error for a budget that no plan fits."""
    return ValueError(
        f"A budget of {format_size(budget)} is too small for these steps. The least "
        f"possible is {least} bytes ({format_size(least)}). Raise it, use a smaller "
        "batch, or cut the largest step with `revcore.chunked`."
    )


def _binomial_plans(
    profiles: Sequence[Profile], most_repetitions: float
) -> Iterator[tuple[Span, ...]]:
    """Plans that recompute everything from ever fewer slots."""
    cuts = [i for i, p in enumerate(profiles) if i == 0 or not p.follows]
    runs = list(itertools.pairwise([*cuts, len(profiles)]))
    if any(p.passes for p in profiles):
        return
    longest = max(stop - start for start, stop in runs)
    for slots in range(min(longest, 2 * math.isqrt(longest) + 32), 0, -1):
        if repetitions(longest, slots) <= most_repetitions:
            yield tuple(Span("recompute", start, stop, slots) for start, stop in runs)


def _solo_spans(index: int, profile: Profile) -> Iterator[Span]:
    """The ways to treat one step, other than in a longer span."""
    yield Span("keep", index, index + 1)
    if not (length := profile.passes):
        return
    groups = {1, *(2**k for k in range(length.bit_length())), math.isqrt(length)}
    tails = {length * k // 32 for k in range(32)} | set(range(min(length, 4)))
    ways = {
        Passes(group, (length - tail) // group, tail + (length - tail) % group)
        for group, tail in itertools.product(groups, tails)
        if length - tail >= group and group * group <= 2 * length
    }
    few = {*range(1, 9), *(2**k for k in range(length.bit_length()))}
    ways |= {Passes(1, slots, 1) for slots in few if slots < length - 1}
    for passes in sorted(ways):
        yield Span("recompute", index, index + 1, None, passes)


@final
class _Chain:
    """The steps as arrays, with the least budget for each suffix of them."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.length = n = len(profiles)
        self.solos: list[list[tuple[Span, Footprint]]] = [
            [(span, footprint(profiles, span)) for span in _solo_spans(i, p)]
            for i, p in enumerate(profiles)
        ]
        kept = [solos[0][1] for solos in self.solos]
        self.state, self.end, self.work = np.array(
            [(p.state, p.end, p.work) for p in profiles], float
        ).T
        self._saved = np.cumsum([0.0, *(own.held for own in kept)])
        self._top = self._saved[:-1] + [own.need for own in kept]
        self.spent = np.cumsum(
            [
                (0.0, 0.0),
                *(
                    (p.cost * (p.passes or 1), (p.undo or 0) * (p.passes or 1))
                    for p in profiles
                ),
            ],
            axis=0,
        )
        self._stops = np.empty((n, 2), int)  # How far a span from each step can reach.
        recompute = invert = n
        for i, p in reversed(list(enumerate(profiles))):
            self._stops[i] = recompute, i if p.undo is None else invert
            recompute = recompute if p.follows else i
            invert = invert if p.undo is not None and p.follows else i
        self.least = np.zeros(n + 1)
        for i in reversed(range(n)):
            options = [
                max(own.need, own.held + self.least[i + 1]) for _, own in self.solos[i]
            ]
            for inverts in (False, True):
                if len(need := self.needs(i, inverts)):
                    ends = self.state[i] + self.end[i : i + len(need)]
                    held = ends if inverts else self.state[i]
                    options.append(
                        np.maximum(
                            need, held + self.least[i + 1 : i + 1 + len(need)]
                        ).min()
                    )
            self.least[i] = min(options)

    def needs(self, start: int, inverts: bool) -> Table:
        """The `need` of a span from `start`, for each length from 1 on."""
        stop = self._stops[start, int(inverts)]
        if inverts:
            return np.maximum.accumulate(self.work[start:stop] + self.state[start])
        rising: Table = np.maximum.accumulate(self._top[start:stop])
        return rising + float(self.state[start] - self._saved[start])

    def price(self, budget: int) -> float:
        """The operations that one more byte saves, if the thriftiest steps are stored."""
        saved, cost = np.diff(self._saved), np.diff(self.spent[:, 0])
        worth = cost / np.maximum(saved, 1)
        order = np.argsort(-worth, kind="stable")
        fit = np.searchsorted(np.cumsum(saved[order]), budget - self.least[0])
        return float(worth[order[min(fit, self.length - 1)]])


@final
class _Sweep:
    """One pass over the steps. Partial plans are the rows of tables."""

    def __init__(self, chain: _Chain, budget: int) -> None:
        self._chain, self._budget, self._price = chain, budget, chain.price(budget)
        # For each step, each closed plan's parent and last span: a start and whether
        # it inverts, or, where the start is negative, the index of a solo.
        self._history: list[Table] = []

    def run(self) -> list[Span]:
        closed, opened = np.zeros((1, 6)), np.zeros((0, 6))
        for i in range(self._chain.length):
            opened = self._open(i, closed, opened)
            closed = self._close(i, closed, opened)
            self._history.append(closed)
        spans, stop, row = [], self._chain.length, len(closed) - 1
        while stop:
            plan = self._history[stop - 1][row].astype(int)
            if plan[_START] < 0:
                spans.append(self._chain.solos[stop - 1][plan[_INVERTS]][0])
            else:
                spans.append(
                    Span(
                        "invert" if plan[_INVERTS] else "recompute",
                        int(plan[_START]),
                        stop,
                    )
                )
            stop, row = spans[-1].start, plan[_PARENT]
        return spans[::-1]

    def _open(self, i: int, closed: Table, opened: Table) -> Table:
        """The plans whose last span takes in step `i`."""
        chain, tables = self._chain, [opened]
        for inverts in (False, True):
            if len(need := chain.needs(i, inverts)):
                new = closed.copy()
                new[:, _LIMIT] = i + np.searchsorted(
                    need, self._budget - new[:, _HELD], "right"
                )
                new[:, _HELD] += chain.state[i]
                new[:, _COST] -= chain.spent[i, int(inverts)]
                new[:, _PARENT] = np.arange(len(new))
                new[:, _START], new[:, _INVERTS] = i, inverts
                tables.append(new)
        opened = np.concatenate(tables)
        opened = opened[opened[:, _LIMIT] > i]
        if len(opened) <= 12 * _BANDS:
            return opened
        band = 2 * self._band(opened) + opened[:, _INVERTS].astype(int)
        # The children of the plans that hold least are what guarantees an answer.
        keep = opened[:, _PARENT] == 0
        keep[_firsts(band, self._score(opened))] = True
        keep[_firsts(band, -opened[:, _LIMIT])] = True
        return np.compress(keep, opened, axis=0)

    def _close(self, i: int, closed: Table, opened: Table) -> Table:
        """The plans that end with step `i`, from the one that holds least."""
        chain, ended = self._chain, opened.copy()
        inverts = ended[:, _INVERTS].astype(int)
        ended[:, _HELD] += inverts * chain.end[i]
        ended[:, _COST] += chain.spent[i + 1][inverts]
        tables = [ended]
        for choice, (_, own) in enumerate(chain.solos[i]):
            new = closed[
                : np.searchsorted(closed[:, _HELD], self._budget - own.need, "right")
            ].copy()
            new[:, :_PARENT] += own.held, own.extra
            new[:, _PARENT] = np.arange(len(new))
            new[:, _START], new[:, _INVERTS] = -1, choice
            tables.append(new)
        plans = np.concatenate(tables)
        if i + 1 < chain.length:
            plans = plans[plans[:, _HELD] + chain.least[i + 1] <= self._budget]
        plans = plans[np.argsort(plans[:, _HELD], kind="stable")]
        cheapest = np.minimum.accumulate(np.append(np.inf, plans[:-1, _COST]))
        plans = plans[plans[:, _COST] < cheapest]
        if len(plans) <= 2 * _BANDS or i + 1 == chain.length:
            return plans
        best = _firsts(self._band(plans), self._score(plans))
        return np.take(plans, np.union1d([0], best), axis=0)

    def _band(self, plans: Table) -> np.ndarray[Any, Any]:
        return (plans[:, _HELD] * (_BANDS / self._budget)).astype(int)

    def _score(self, plans: Table) -> Table:
        return plans[:, _COST] + self._price * plans[:, _HELD]


def _firsts(band: np.ndarray[Any, Any], key: Table) -> np.ndarray[Any, Any]:
    """The index of a least key in each band."""
    least = np.full(band.max() + 1, np.inf)
    np.minimum.at(least, band, key)
    (winners,) = np.nonzero(key == least[band])
    chosen = np.full(len(least), -1)
    chosen[band[winners]] = winners
    return chosen[chosen >= 0]


def _merged(spans: Sequence[Span]) -> tuple[Span, ...]:
    """`spans`, with neighbours that keep everything joined."""
    merged: list[Span] = []
    for span in spans:
        if merged and span.mode == merged[-1].mode == "keep":
            span = span._replace(start=merged.pop().start)
        merged.append(span)
    return tuple(merged)
