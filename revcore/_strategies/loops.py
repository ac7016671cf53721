"""Schedules for loops that stay rolled: those inside others, and those that stop.

A loop that may stop at any pass cannot place its states in advance. It keeps every
state until its slots are full, then every second one, then every fourth, and so on. With
an odd number of slots, the state of pass `p` goes in slot `p % slots`, which by then
holds one that the wider stride has no use for.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._program.spans import Outline, Passes, Span, Strategy
from .binomial import reaches, split
from .online import group_size
from .strategies import Checkpoint, in_groups_of

LONG = 64  # A shorter loop is a stack of layers, whose time matters as much.


def nested(spans: Sequence[Span], steps: Sequence[Outline]) -> list[Span]:
    """`spans`, with each loop's slots shared with the loops inside it."""
    return [_shared(span, steps[span.start]) for span in spans]


def _shared(span: Span, loop: Outline) -> Span:
    passes = span.passes
    if loop.inner == 1 or not loop.passes or not (passes or span.slots):
        return span
    if passes and passes.group > 1:
        return span._replace(within=0)
    slots = passes.slots if passes else span.slots or 1
    # Each level then repeats its passes about equally often.
    share = math.log(loop.inner) / math.log(loop.inner * loop.passes)
    within = (
        max(round(slots * share), 1)
        if slots < 4
        else min(max(round(slots * share), 2), slots - 2)
    )
    own = max(slots - within, 1)
    if passes:
        return span._replace(passes=passes._replace(slots=own), within=within)
    return span._replace(slots=own, within=within)


def sized(
    memory: Strategy,
    passes: Passes,
    length: int,
    measure: Callable[[], tuple[int, int]],
) -> Passes:
    """Under `Checkpoint()`, groups that suit the bytes of a state and of activations."""
    if not isinstance(memory, Checkpoint) or passes.group == 1:
        return passes
    state, saved = measure()
    group = group_size(length, state, saved)
    in_groups = -(-length // group) * state + group * saved
    if length < LONG:
        # Keeping one large pass saves little time, and XLA may give it its own buffers.
        last = passes.tail > 0 and memory.destination is None and group > 1
        return in_groups_of(group, length, last)
    if in_groups > 2 * math.sqrt(length) * state + saved:
        # Heavy passes are replayed one at a time, for one more evaluation of each.
        return Passes(1, math.isqrt(2 * length), 0)
    # A trace counts what the gradients of all inputs need, and few want them all.
    return _evenly(length, group, state, 2 * saved // 3)


def _evenly(length: int, group: int, state: int, saved: int) -> Passes:
    """Groups near this size with a low peak. Passes that are left over are kept."""

    def peak(size: int) -> int:
        return length // size * state + (size + 4 * (length % size)) * saved

    near = range(group - group // 3, group + group // 2 + 1)
    return in_groups_of(min(near, key=peak), length, last=False)


def inner_span(loop: Outline, within: int) -> Span:
    """How a loop is recomputed inside one whose span has so many slots `within`."""
    (span,) = Checkpoint(within or None).spans([loop])
    if not within and span.passes and loop.passes:
        span = span._replace(passes=_evenly(loop.passes, span.passes.group, 1, 1))
    return nested([span], [loop])[0]


def stopping_span(most: int, slots: int) -> Span:
    return Span("recompute", 0, 1, None, Passes(1, min(slots, most), 0))


def stopping_slots(memory: Strategy, most: int) -> int:
    """How many states a loop of at most so many passes may keep under a `Schedule`."""
    if isinstance(memory, Checkpoint):
        return memory.slots or math.isqrt(2 * most) + 1
    return most


def forward_slots(most: int, slots: int) -> int:
    """How many of them its forward fills. The backward needs some free to start with."""
    if slots >= most:
        return most
    count = slots - min(slots // 2, (most // slots).bit_length())
    return count - 1 + count % 2


def next_stop(xp: Any, most: int, slots: int, position: Any, stride: Any) -> Any:
    """Where the forward keeps a state after that at `position`, and its stride then."""
    if slots == 1:
        return position + most, stride
    stride = xp.where(position // stride == slots - 1, 2 * stride, stride)
    return position + stride, stride


def stopping_stride(xp: Any, most: int, slots: int, gap: Any, free: Any) -> Any:
    """`split`, for the backward of such a loop. More slots would only enlarge the table."""
    slots = min(slots, 64)
    table = xp.asarray(reaches(most + 1, slots, 2))
    return split(xp, table, gap + 1, xp.minimum(free, slots))
