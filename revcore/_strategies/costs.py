"""What steps cost in memory and time under each way of treating them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._program.spans import Kind, Passes, Span
from .binomial import advances

ELEMENT_COST = 16
"""Writing an element takes about as long as this many operations of a matrix product."""


class Profile(NamedTuple):
    """One step's sizes in bytes and its costs in operations. For a loop, one pass's.

    Attributes:
        state: Its input, if that is kept.
        end: Its output, if that is kept to undo it from.
        saved: What ordinary autodiff keeps of it, the weights apart.
        work: The most that is alive while it is replayed and differentiated, including
            `saved`, the state and the cotangents.
        cost: Of recomputing it.
        undo: Of rebuilding its input and `saved` from its output; `None` if it cannot.
        passes: If it is a loop that stays rolled, its length.
        follows: Whether it can be replayed from the previous step's output.
        drifts: Whether undoing it rounds, and so may fail.
    """

    state: int
    end: int
    saved: int
    work: int
    cost: float
    undo: float | None = None
    passes: int | None = None
    follows: bool = True
    drifts: bool = False


def undo_cost(kind: Kind, cost: float) -> float | None:
    """A step's `undo`. An inverse that rounds is charged double, to discourage it."""
    return {Kind.MOVES: 2 * cost, Kind.ADDS: cost, Kind.ROUNDS: 2 * cost}.get(kind)


class Footprint(NamedTuple):
    """A span's bytes and extra operations.

    Attributes:
        held: From its forward until its backward.
        need: At most, during its own forward and backward.
        extra: Beyond those of ordinary autodiff.
    """

    held: int
    need: int
    extra: float


def footprint(profiles: Sequence[Profile], span: Span) -> Footprint:
    own = profiles[span.start : span.stop]
    work, passes = max(p.work for p in own), [p.passes or 1 for p in own]
    if span.passes is not None:
        return _of_loop(own[0], span.passes)
    if span.mode == "invert":
        undo = sum(n * (p.undo or 0) for n, p in zip(passes, own, strict=True))
        spare = max(span.slots - 1, 0) * max(p.state for p in own) if span.slots else 0
        first = own[0].state
        return Footprint(first + own[-1].end, first + spare + work, undo)
    cost = sum(n * p.cost for n, p in zip(passes, own, strict=True))
    if span.slots is not None:
        slots = min(span.slots, max(len(own) - 1, 1))
        states = own[0].state + (slots - 1) * max(p.state for p in own)
        return Footprint(
            own[0].state,
            states + work,
            cost * (1 + advances(len(own), slots) / len(own)),
        )
    saved = need = 0
    for n, p in zip(passes, own, strict=True):
        need, saved = max(need, saved + (n - 1) * p.saved + p.work), saved + n * p.saved
    if span.mode == "keep":
        return Footprint(saved, need, 0.0)
    return Footprint(own[0].state, own[0].state + need, cost)


def _of_loop(loop: Profile, passes: Passes) -> Footprint:
    group, slots, tail = passes
    groups = ((loop.passes or 0) - tail) // group
    states = min(slots, groups) * loop.state
    need = states + (max(group, tail) - 1) * loop.saved + loop.work
    # Of the schedule for one more group, the forward makes the first `groups` advances.
    replays = advances(groups + 1, slots)
    return Footprint(states + tail * loop.saved, need, replays * group * loop.cost)


def peak(profiles: Sequence[Profile], spans: Sequence[Span]) -> int:
    """The most bytes alive at once."""
    held = most = 0
    for span in spans:
        own = footprint(profiles, span)
        held, most = held + own.held, max(most, held + own.need)
    return most


def forward_cost(profiles: Sequence[Profile]) -> float:
    return math.fsum((p.passes or 1) * p.cost for p in profiles)


def timeline(
    profiles: Sequence[Profile], spans: Sequence[Span]
) -> Iterator[tuple[float, int]]:
    """Bytes against operations, at the ends and the peak of each span.

    It takes a backward for twice its forward.
    """
    prints = [footprint(profiles, span) for span in spans]
    costs = [forward_cost(profiles[span.start : span.stop]) for span in spans]
    time, held = 0.0, 0
    yield time, held
    for own, cost in zip(prints, costs, strict=True):
        time, held = time + cost, held + own.held
        yield time, held
    for span, own, cost in zip(spans[::-1], prints[::-1], costs[::-1], strict=True):
        held -= own.held
        at_once = span.mode != "invert" and span.slots is None and span.passes is None
        yield time + (own.extra if at_once else 0), held + own.need
        time += own.extra + 2 * cost
        yield time, held + (0 if at_once else own.need)
    yield time, 0
